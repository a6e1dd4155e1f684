"""A YAML or JSON file as lists, mappings and strings that remember their lines.

Only PyYAML's composer runs, never a constructor, so a file can build no object.
"""

import re
from typing import Any

import yaml

from gan_zero.schedule.errors import ScheduleError, fault, show
from gan_zero.schedule.text_file import UNDECODABLE, read_text

MAX_DEPTH = 12
MAX_VALUES = 10_000

_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_TAG = "tag:yaml.org,2002:merge"
_ENCODING_FIX = "Save the schedule as plain UTF-8 text."


class _Located:
    def __init__(self) -> None:
        super().__init__()
        self.places: dict[object, str] = {}


class _Mapping(_Located, dict[str, object]):
    pass


class _List(_Located, list[object]):
    pass


def place_of(container: object, key: object, otherwise: str) -> str:
    """The file and line of `container[key]`, if the container came from `read_yaml`."""
    return container.places.get(key, otherwise) if isinstance(container, _Located) else otherwise


def read_yaml(path: str) -> tuple[object, str]:
    """The file's one document, and where it begins. Every scalar in it is a string or None."""
    text = read_text(path)
    if text.lstrip().startswith("{"):
        # JSON may be indented with tabs, and between braces indentation means nothing.
        text = text.replace("\t", " ")
    _refuse_foreign_lines(text, path)
    try:
        root = _Composer(text, path).only_document()
    except yaml.reader.ReaderError as error:
        where = _line(path, text.count("\n", 0, error.position))
        raise fault(where, f"found the control character U+{error.character:04X}.", _ENCODING_FIX) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_fault(error, text, path) from None
    if root is None:
        return None, _line(path, 0)
    return _Expander(path).expand(root, depth=0), _line(path, root.start_mark.line)


def _line(path: str, index: int) -> str:
    return f"{path}, line {index + 1}"


def _refuse_foreign_lines(text: str, path: str) -> None:
    """YAML would take these for the start of a value, and report a puzzling fault somewhere after them."""
    for index, line in enumerate(text.split("\n")):
        if line.lstrip().startswith(("```", "~~~")):
            raise fault(_line(path, index), "found a Markdown fence.", "Remove it, and the one that closes it.")
        if re.search(r"(^|\s)(//|/\*)", line.partition("#")[0]):
            raise fault(_line(path, index), "found a comment in the style of C.", "Begin comments with `#`.")


def _too_deep(where: str) -> ScheduleError:
    return fault(
        where,
        f"values are nested more than {MAX_DEPTH} deep, the limit for a schedule.",
        "Remove the extra levels, or the alias that contains itself.",
    )


def _too_many(where: str) -> ScheduleError:
    return fault(
        where,
        f"with its aliases written out, the file holds more than {MAX_VALUES} values, the limit for a schedule.",
        "Use fewer aliases and shorter lists.",
    )


def _syntax_fault(error: yaml.MarkedYAMLError, text: str, path: str) -> ScheduleError:
    mark = error.problem_mark or error.context_mark
    assert mark is not None
    if text[mark.index : mark.index + 1] == "\t":
        return fault(_line(path, mark.line), "found a tab, which YAML doesn't allow here.", "Replace it with spaces.")
    problem = ", ".join(part for part in (error.context, error.problem) if part)
    fix = "Check the indentation, and that every key is followed by a colon and a space."
    if "alias" in problem or "anchor" in problem:
        fix = "Define each anchor once, as `&NAME`, before its first use as `*NAME`."
    elif error.context_mark is not None and ("flow" in problem or "quoted" in problem):
        fix = f"Check the commas, and close the bracket or quote that opens on line {error.context_mark.line + 1}."
    elif error.context_mark is not None and "simple key" in problem:
        mark = error.context_mark
    last_line = text.rstrip().count("\n")
    return fault(_line(path, min(mark.line, last_line)), f"not valid YAML: {problem}.", fix)


class _Composer(yaml.SafeLoader):
    """Refuses tags, and stops at the limits before the rest of the file is parsed."""

    def __init__(self, text: str, path: str) -> None:
        super().__init__(text)
        self._path = path
        self._depth = 0
        self._values = 0

    def only_document(self) -> yaml.Node | None:
        document = None
        while self.check_node():
            node = self.get_node()
            if node is None or node.tag == _NULL_TAG:
                continue
            if document is not None:
                where = _line(self._path, node.start_mark.line)
                raise fault(where, "a second YAML document begins here.", "Remove the `---` and join the two.")
            document = node
        return document

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError):
            # PyYAML lets these out for an escape past the last character, such as "\UFFFFFFFF".
            raise fault(_line(self._path, self.line), "found an escape that is out of range.", "Remove it.") from None

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        where = _line(self._path, event.start_mark.line)
        if getattr(event, "tag", None):
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise fault(where, f"found the tag {show(tag)}, but a schedule holds plain values only.", "Remove the tag.")
        self._values += 1
        if self._values > MAX_VALUES:
            raise _too_many(where)
        if self._depth > MAX_DEPTH:
            raise _too_deep(where)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Expander:
    """Writes out aliases and `<<` merges. They can multiply a small file, so the limits are counted again."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._values = 0

    def expand(self, node: yaml.Node, depth: int) -> object:
        self._values += 1
        if self._values > MAX_VALUES:
            raise _too_many(self._where(node))
        if depth > MAX_DEPTH:
            raise _too_deep(self._where(node))
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            items = _List()
            for index, item in enumerate(node.value):
                items.append(self.expand(item, depth + 1))
                items.places[index] = self._where(item)
            return items
        if UNDECODABLE in node.value:
            raise fault(self._where(node), f"{show(node.value)} holds bytes that are not UTF-8.", _ENCODING_FIX)
        return None if node.tag == _NULL_TAG else node.value

    def _mapping(self, node: yaml.MappingNode, depth: int) -> _Mapping:
        mapping = _Mapping()
        first_lines: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, where = self.expand(key_node, depth), self._where(key_node)
            if not isinstance(key, str):
                raise fault(where, f"a key must be a word, but this one is {show(key)}.", "Write `key: value`.")
            if key in first_lines:
                fix = "Keep one. If a new phase begins here, put `- ` before it." if key == "name" else "Keep one."
                raise fault(where, f"the key {show(key)} is repeated; it is first on line {first_lines[key]}.", fix)
            first_lines[key] = key_node.start_mark.line + 1
            value = self.expand(value_node, depth)
            if key_node.tag == _MERGE_TAG:
                _merge(mapping, value, where)
            else:
                mapping[key], mapping.places[key] = value, where
        return mapping

    def _where(self, node: yaml.Node) -> str:
        return _line(self._path, node.start_mark.line)


def _merge(mapping: _Mapping, defaults: object, where: str) -> None:
    for source in defaults if isinstance(defaults, list) else [defaults]:
        if not isinstance(source, _Mapping):
            raise fault(where, f"`<<` merges mappings, but is given {show(source)}.", "Write `<<: *NAME`.")
        for key, value in source.items():
            if key not in mapping:
                mapping[key], mapping.places[key] = value, source.places[key]
