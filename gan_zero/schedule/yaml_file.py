"""A YAML or JSON file as lists, mappings and strings that remember their lines.

PyYAML decodes the bytes. Only its composer runs, never a constructor, so a file can build no object.
"""

import os
from typing import Any

import yaml

from gan_zero.schedule.errors import ScheduleError, did_you_mean, fault, show

MAX_FILE_BYTES = 256 * 1024
MAX_DEPTH = 12
MAX_VALUES = 10_000
MAX_VALUE_CHARACTERS = 1000

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"


class _Mapping(dict[str, object]):
    """A mapping that knows the file and line of each key."""

    places: dict[Any, str]


class _List(list[object]):
    """A list that knows the file and line of each item."""

    places: dict[Any, str]


def place_of(container: object, key: object, otherwise: str) -> str:
    """The file and line of `container[key]`, if the container came from `read_yaml`."""
    return container.places.get(key, otherwise) if isinstance(container, _Mapping | _List) else otherwise


def read_yaml(path: str) -> tuple[object, str]:
    """The file's one document, and where it begins. Every scalar in it is a string or None."""
    return _Loader(_read_bytes(path), path).only_document()


def _read_bytes(path: str) -> bytes:
    if "\n" in path or "\0" in path or not path:
        raise fault("", f"{show(path)} is not a path.", "Pass the path of a YAML file, or the schedule as a mapping.")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        folder, name = os.path.split(os.path.abspath(path))
        neighbours = os.listdir(folder) if os.access(folder, os.R_OK) else []
        fix = f"{did_you_mean(name, set(neighbours) - {name})}Check the path; it was looked for in {folder}."
        raise fault(path, "there is no such file.", fix) from None
    except OSError as error:
        raise fault(path, f"can't be read: {error.strerror}.", "Pass the path of a readable YAML file.") from None
    if len(data) > MAX_FILE_BYTES:
        problem = f"the file is larger than {MAX_FILE_BYTES // 1024} KiB, the limit for a schedule."
        raise fault(path, problem, "Check the path, or shorten the file.")
    return data


class _Loader(yaml.SafeLoader):
    """Composes the file's nodes, and then writes out their aliases and `<<` merges.

    The limits are counted in both passes: the first can be slow on a long file, and the second multiplies a short one.
    """

    def __init__(self, data: bytes, path: str) -> None:
        self._path = path
        self._depth = self._values = 0
        try:
            super().__init__(data)
        except yaml.reader.ReaderError as error:
            raise self._encoding_fault(error, data) from None
        if self.buffer.lstrip("\ufeff \t\r\n").startswith("{"):
            # JSON may be indented with tabs, which PyYAML refuses even between braces.
            self.buffer = self.buffer.replace("\t", " ")

    def only_document(self) -> tuple[object, str]:
        """Return the file's document and its place, or raise if there are several."""
        roots: list[yaml.Node] = []
        try:
            while len(roots) < 2 and self.check_node():
                if (node := self.get_node()) and node.tag != _NULL_TAG:
                    roots.append(node)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_fault(error) from None
        if not roots:
            return None, self._line(0)
        if len(roots) > 1:
            fix = "Remove the `---` and join the two."
            raise fault(self._where(roots[1]), "a second YAML document begins here.", fix)
        self._values = 0
        return self._expand(roots[0], depth=0), self._where(roots[0])

    def fetch_more_tokens(self) -> None:
        """Scan the next token, and refuse an invisible character in it."""
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            # PyYAML lets these out for an escape past the last character, such as "\UFFFFFFFF".
            raise fault(self._line(self.line), "found an escape that is out of range.", "Remove it.") from None
        # To YAML a no-break space is a letter, so it would become part of a key or a value.
        token = self.tokens[-1]
        assert token.start_mark is not None  # Only a token that is made by hand has none.
        for character in token.value if isinstance(token, yaml.ScalarToken) else "":
            if not character.isprintable() and character not in "\t\n":
                problem = f"found the invisible character U+{ord(character):04X}."
                raise fault(self._line(token.start_mark.line), problem, "Type the line again, with plain spaces.")

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Compose the next node, and refuse a tag or a file beyond the limits."""
        event = self.peek_event()
        where = self._line(event.start_mark.line)
        if getattr(event, "tag", None):
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise fault(where, f"found the tag {show(tag)}, but a schedule holds plain values only.", "Remove the tag.")
        self._count_value(where, self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_value(self, where: str, depth: int) -> None:
        self._values += 1
        if self._values > MAX_VALUES:
            problem = f"with its aliases written out, the file holds more than {MAX_VALUES} values"
            raise fault(where, f"{problem}, the limit for a schedule.", "Use fewer aliases and shorter lists.")
        if depth > MAX_DEPTH:
            problem = f"values are nested more than {MAX_DEPTH} deep, the limit for a schedule."
            raise fault(where, problem, "Remove the extra levels, or the alias that contains itself.")

    def _expand(self, node: yaml.Node, depth: int) -> object:
        self._count_value(self._where(node), depth)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = _List(self._expand(item, depth + 1) for item in node.value)
            items.places = {index: self._where(item) for index, item in enumerate(node.value)}
            return items
        if len(node.value) > MAX_VALUE_CHARACTERS:  # Each alias of it would be read, and printed, at full length.
            problem = f"{show(node.value)} is longer than {MAX_VALUE_CHARACTERS} characters, the limit for a value."
            raise fault(self._where(node), problem, "Shorten it.")
        return None if node.tag == _NULL_TAG else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> _Mapping:
        mapping = _Mapping()
        mapping.places = {}
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, where = self._expand(key_node, depth), self._where(key_node)
            if not isinstance(key, str):
                raise fault(where, f"a key must be a word, but this one is {show(key)}.", "Write `key: value`.")
            if key in first_lines:
                fix = "Keep one. If a new phase begins here, put `- ` before it." if key == "name" else "Keep one."
                raise fault(where, f"the key {show(key)} is repeated; it is first on line {first_lines[key]}.", fix)
            first_lines[key] = key_node.start_mark.line + 1
            value = self._expand(value_node, depth)
            if key_node.tag == _MERGE_TAG:
                _merge(mapping, value, where)
            else:
                mapping[key], mapping.places[key] = value, where
        return mapping

    def _encoding_fault(self, error: yaml.reader.ReaderError, data: bytes) -> ScheduleError:
        if error.encoding == "unicode":  # The bytes did decode, and the position counts characters.
            before = data.decode(str(self.encoding))[: error.position]
            problem = f"found the control character U+{error.character:04X}."
        else:
            before = data[: error.position].decode(error.encoding)
            problem = f"found bytes that are not {error.encoding.upper()}."
        line = len(f"{before}.".splitlines()) - 1
        return fault(self._line(line), problem, "Save the schedule as plain UTF-8 text.")

    def _syntax_fault(self, error: yaml.MarkedYAMLError) -> ScheduleError:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        if self.buffer.startswith("\t", mark.index):
            return fault(self._line(mark.line), "found a tab, which YAML doesn't allow here.", "Use spaces instead.")
        problem = ", ".join(part for part in (error.context, error.problem) if part)
        fix = "Check the indentation, that each key has a colon and a space after it, and that comments begin with #."
        if "alias" in problem or "anchor" in problem:
            fix = (
                "Define each anchor once, as `&NAME`, before its first use as `*NAME`. Quote a path that begins with *."
            )
        elif "cannot start" in problem:
            fix = "Remove it, or put the value in quotes."
        elif error.context_mark is not None and ("flow" in problem or "quoted" in problem):
            fix = f"Check the commas, and close the bracket or quote that opens on line {error.context_mark.line + 1}."
        elif error.context_mark is not None and "simple key" in problem:
            mark = error.context_mark
        last_line = len(self.buffer.rstrip("\0 \r\n").splitlines()) - 1
        return fault(self._line(min(mark.line, last_line)), f"not valid YAML: {problem}.", fix)

    def _where(self, node: yaml.Node) -> str:
        return self._line(node.start_mark.line)

    def _line(self, index: int) -> str:
        return f"{self._path}, line {index + 1}"


def _merge(mapping: _Mapping, defaults: object, where: str) -> None:
    for source in defaults if isinstance(defaults, list) else [defaults]:
        if not isinstance(source, _Mapping):
            raise fault(where, f"`<<` merges mappings, but is given {show(source)}.", "Write `<<: *NAME`.")
        for key, value in source.items():
            if key not in mapping:
                mapping[key], mapping.places[key] = value, source.places[key]
