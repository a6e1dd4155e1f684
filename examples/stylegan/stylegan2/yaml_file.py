"""A YAML file of `name: value` lines. No value may be nested, so no alias can multiply it."""

from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .errors import InputError, shortened, shown

MAX_BYTES = 64 * 1024
_DEEPEST, _MOST_MERGED = 20, 200
_FORM = "Write one setting on each line, such as `batch: 32`."


class Line(NamedTuple):
    where: str
    name: str
    text: str  # as it was typed
    value: Any  # as YAML reads it


class _FlatLoader(yaml.SafeLoader):
    def __init__(self, content: bytes, path: Path) -> None:
        super().__init__(content)
        self.path, self.depth = path, 0
        if self.buffer.lstrip("\ufeff \t\r\n").startswith("{"):  # JSON may be indented with tabs, and YAML may not
            self.buffer = self.buffer.replace("\t", " ")

    def where(self, mark: Any) -> str:
        return f"{self.path}, line {mark.line + 1}"

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Only YAML's merge key, `<<`, may hold a mapping, or a list of mappings."""
        event = self.peek_event()
        merges = _is_merge(index) or (isinstance(parent, yaml.SequenceNode) and self.depth > 1)
        kinds = (yaml.MappingNode, yaml.SequenceNode) if _is_merge(index) else yaml.MappingNode
        node = None
        if not parent or (merges and self.depth < _DEEPEST) or not isinstance(event, yaml.CollectionStartEvent):
            self.depth += 1
            node = super().compose_node(parent, index)
            self.depth -= 1
        if parent and not isinstance(node, kinds if merges else yaml.ScalarNode):
            problem = "not valid YAML for a setting, which can't be a list or a mapping"
            raise InputError(f"{self.where(event.start_mark)}: {problem}. {_FORM}")
        if isinstance(event, yaml.MappingStartEvent):
            self.merge(node)
        return node

    def merge(self, mapping: Any) -> None:
        """Unlike PyYAML's own, this keeps each name once, so merges of merges don't multiply."""
        own = [(key, value) for key, value in mapping.value if not _is_merge(key)]
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for held in reversed([value for key, value in mapping.value if _is_merge(key)]):
            for source in dict.fromkeys(held.value if isinstance(held, yaml.SequenceNode) else [held]):
                merged = {pair[0].value: pair for pair in source.value if not _is_merge(pair[0])} | merged
                if len(merged) > _MOST_MERGED:
                    raise InputError(f"{self.where(mapping.start_mark)}: merges too many settings. {_FORM}")
        names = {key.value for key, _ in own}
        mapping.value = [pair for name, pair in merged.items() if name not in names] + own

    def read_line(self, key: yaml.Node, value: yaml.Node) -> Line:
        where = self.where(key.start_mark)
        try:
            return Line(where, key.value, value.value, self.construct_object(value, deep=True))
        except Exception:  # a tag, a date or a number that can't be built raises nearly every type
            raise InputError(f"{where}: the value {shown(value.value)} can't be read. {_FORM}") from None


def _is_merge(key: Any) -> bool:
    return isinstance(key, yaml.ScalarNode) and key.tag == "tag:yaml.org,2002:merge"


def read_lines(path: Path) -> list[Line]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for settings. Check the path.")
    try:
        loader = _FlatLoader(content, path)
        root = loader.get_single_node()
    except InputError:
        raise
    except yaml.MarkedYAMLError as error:
        problem = shortened(", ".join(filter(None, (error.context, error.problem))), 160)
        fix = "Replace the file's no-break spaces with plain ones." if "\xa0" in loader.buffer else _FORM
        raise InputError(f"{loader.where(error.problem_mark)}: not valid YAML: {problem}. {fix}") from None
    except (yaml.YAMLError, ValueError, OverflowError):
        raise InputError(
            f"{path} is not valid YAML: it has a character that can't be read. Save it as UTF-8."
        ) from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} holds no settings. {_FORM}")
    return [loader.read_line(key, value) for key, value in root.value]
