"""Read YAML into plain data, and remember the line that each value came from."""

from __future__ import annotations

import codecs
import os
import re
import unicodedata
from pathlib import Path
from typing import Any, Literal

import yaml

from tvmpack import limits
from tvmpack.errors import InputError
from tvmpack.recipe import yaml_syntax

Key = tuple[str | int, ...]

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_TAGS = {
    yaml.MappingNode: ("map",),
    yaml.SequenceNode: ("seq",),
    yaml.ScalarNode: (yaml_syntax.PLAIN, "str", "int", "float", "bool", "null"),
}
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TOO_LARGE = (
    f"the recipe has more than {limits.RECIPE_VALUES:,} values, {limits.RECIPE_DEPTH} levels or "
    f"{limits.RECIPE_CHARACTERS >> 20} MB of text, once its aliases are expanded"
)


class Document:
    """Plain scalars follow YAML 1.2, so `no`, `on`, `010` and `1:32` mean what they seem to."""

    def __init__(self, path: Path) -> None:
        self.path = path
        text = self._read()
        self._lines = text.split("\n")
        self._line_of: dict[Key, int] = {}
        self._overridden: dict[Key, str] = {}
        self._values = self._characters = 0
        try:
            root = yaml_syntax.compose(text)
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        self.data: Any = None if root is None else self._convert(root, ())

    def where(self, key: Key) -> str:
        """The file, line and text of a value, or of the nearest one around it."""
        for overridden, where in reversed(self._overridden.items()):
            if key[: len(overridden)] == overridden:
                return where
        while key and key not in self._line_of:
            key = key[:-1]
        return self._at(self._line_of[key]) if key else str(self.path)

    def read_value(self, text: str, key: Key, where: str) -> Any:
        """A value that is given elsewhere than in the file. Errors about it will name `where`."""
        self._overridden.pop(key, None)
        self._overridden[key] = where
        try:
            node = yaml_syntax.compose(text)
        except yaml.YAMLError:
            remedy = "Close its brackets, or put quotes around it, inside the shell's."
            raise self.error(key, "the value is not valid YAML", remedy) from None
        # YAML would quietly drop the end of "run #2".
        is_plain = node is None or (isinstance(node, yaml.ScalarNode) and not node.style)
        return typed(text.strip(), key) if is_plain or not node else self._convert(node, key)

    def error(self, key: Key, message: str, remedy: str = "") -> InputError:
        return InputError(message, where=self.where(key), remedy=remedy)

    def _at(self, line: int) -> str:
        line = min(line, len(self._lines) - 1)
        return f"{self.path}:{line + 1}   {self._lines[line].strip()[:120]}".rstrip()

    def _read(self) -> str:
        if self.path.suffix.lower() == ".onnx":
            remedy = f'Run "tvmpack init {self.path}" to write a recipe for it.'
            raise InputError(f"{self.path} is a model, not a recipe", remedy=remedy)
        if self.path.is_dir():
            remedy = "Give the recipe's YAML file; --only chooses among its targets."
            raise InputError(f"{self.path} is a folder, not a recipe", remedy=remedy)
        try:
            with self.path.open("rb") as file:
                content = file.read(limits.RECIPE_BYTES + 1)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        if len(content) > limits.RECIPE_BYTES:
            most = limits.RECIPE_BYTES >> 20
            raise InputError(f"{self.path} is larger than the {most} MB allowed a recipe")
        encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError as error:
            line = content[: error.start].count(b"\n") + 1
            where, remedy = f"{self.path}:{line}", "Save it as UTF-8."
            raise InputError(f"{self.path} is not UTF-8 text", where=where, remedy=remedy) from None
        if "\0" in text:
            raise InputError(f"{self.path} is not UTF-8 text", remedy="Save it as UTF-8.")
        # Editors and web pages leave these where spaces were typed.
        text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
        blanks = r"(?m)^[ \xa0]+|(?<![ \t\xa0])[ \t\xa0]+$|(?<=:)[ \t\xa0]+"
        text = re.sub(r"(?m)^[ \t\xa0]+$", lambda m: " " * len(m[0]), text)
        return re.sub(blanks, lambda m: " " * len(m[0]), text)

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        mark = error.problem_mark or error.context_mark
        line = mark.line if mark else 0
        if isinstance(error, yaml_syntax.TooLarge):
            return InputError(_TOO_LARGE, where=self._at(line))
        problem = " ".join(filter(None, [error.context, error.problem]))
        around = self._lines[min(line, len(self._lines) - 1)]
        remedy = yaml_syntax.remedy(problem, around)
        return InputError(f"not valid YAML: {problem}", where=self._at(line), remedy=remedy)

    def _convert(self, node: yaml.Node, key: Key) -> Any:
        self._values += 1
        if self._values > limits.RECIPE_VALUES or len(key) > limits.RECIPE_DEPTH:
            raise self.error(key, _TOO_LARGE)
        tag = node.tag.removeprefix("tag:yaml.org,2002:")
        if tag not in _TAGS[type(node)]:
            raise self.error(key, f'the YAML tag "{node.tag}" has no meaning in a recipe')
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, 0)
        if isinstance(node, yaml.SequenceNode):
            self._line_of.update({(*key, i): n.start_mark.line for i, n in enumerate(node.value)})
            return [self._convert(item, (*key, i)) for i, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        text = self._text(node, key)
        value = text if tag == "str" else typed(text, key)
        return float(value) if tag == "float" and type(value) is int else value

    def _text(self, node: yaml.ScalarNode, key: Key) -> str:
        text: str = node.value
        self._characters += len(text)
        if self._characters > limits.RECIPE_CHARACTERS:
            raise self.error(key, _TOO_LARGE)
        if "\0" in text:
            raise self.error(key, "a value holds \\0", "Write paths with /, or in single quotes.")
        try:
            # JSON writes a character beyond the first 65,536 as two escapes.
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            message = "a value holds half of a character"
            raise self.error(key, message, "Remove the escape that starts with \\ud.") from None

    def _mapping(self, node: yaml.Node, key: Key, merges: int) -> dict[str, Any]:
        self._values += 1
        if self._values > limits.RECIPE_VALUES:
            raise self.error(key, _TOO_LARGE)
        if not isinstance(node, yaml.MappingNode) or merges > limits.RECIPE_DEPTH:
            raise self.error(key, '"<<" must name mappings, and not without end')
        result: dict[str, Any] = {}
        own: dict[str, tuple[int, yaml.Node]] = {}
        for name, value in node.value:
            where = self._at(name.start_mark.line)
            if not isinstance(name, yaml.ScalarNode):
                remedy = "Put quotes around a value that starts with a brace."
                raise InputError("a key must be a plain name", where=where, remedy=remedy)
            if node.flow_style and not name.style and ":" in name.value and value.value == "":
                remedy = "Put a space after the colon."
                raise InputError(f'the key "{name.value}" has no value', where=where, remedy=remedy)
            if name.tag == yaml_syntax.MERGE:
                for base in (
                    reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]
                ):
                    result.update(self._mapping(base, key, merges + 1))
            elif (text := self._text(name, key)) in own:
                remedy = f"It is on line {own[text][0] + 1} too. Remove or rename one."
                raise InputError(f'the key "{text}" is given twice', where=where, remedy=remedy)
            else:
                own[text] = (name.start_mark.line, value)
        for name, (line, value) in own.items():
            place = (*key, name)
            self._line_of[place] = line
            result[name] = self._convert(value, (*key, name))
        return result


def located(folder: Path, text: str) -> Path:
    """The path that a document in `folder` means."""
    slashed = text.replace("\\", "/")
    # macOS stores an accent apart from its letter, and editors type them as one.
    spellings = [text, slashed, *(unicodedata.normalize(form, slashed) for form in _FORMS)]
    paths = [folder / os.path.expanduser(spelling) for spelling in spellings]
    return next(filter(os.path.exists, paths), paths[1])


def path_mistake(text: str) -> str:
    """The remedy, if a path that does not exist cannot be what its writer meant."""
    if re.search(r"[\x00-\x1f]", text):
        return "Between double quotes, \\ starts an escape. Write it with /, or in single quotes."
    if re.match(r"[A-Za-z]:[\\/]", text):
        return "It names a drive of Windows. Write the path on this machine."
    if re.match(r"\\|\w{2,}://", text):
        return "It must be a path on this machine, written with /."
    if re.match(r"~\w", text) and os.path.expanduser(text) == text:
        return "It names the home of no user here. Write ~/ for your own."
    if re.search(r"\{\{? *\w+ *\}", text):
        return "Only ${VARIABLE} is filled in there."
    if variable := re.search(r"(?:^|[\\/._-])(?:\$\(?([A-Za-z_]\w*)|%(\w+)%)", text):
        return f"Write the variable as ${{{variable[1] or variable[2]}}}."
    if re.fullmatch("[\u2018\u201c].*[\u2019\u201d]", text):
        return "Its quotes are typographic ones. Remove them."
    return ""


def is_argument(key: Key) -> bool:
    """Whether the key is in a function's or a variant's `args`."""
    inner = key[4:] if key[2:3] == ("variants",) else key[2:]
    return key[:1] == ("functions",) and inner[:1] == ("args",)


def typed(text: str, key: Key) -> Any:
    """The value of a scalar without quotes."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    number: float
    if re.fullmatch(r"[-+]?[0-9]{1,300}", text):
        number = int(text)
    elif re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        number = float(text)
    elif re.fullmatch(r"[-+]?\.(inf|Inf|INF)", text):
        number = float(text.replace(".", ""))
    else:
        return text
    # A revision such as 1.10 or 0123e45 must keep its spelling; the schema reads sizes from text.
    return number if is_argument(key) or str(number) == text else text
