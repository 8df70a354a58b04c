"""An object in a quantisation config. Every refusal names its key."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from evenmoe._checkpoint.messages import shown
from evenmoe._torch.library import error_message


class Section:
    def __init__(
        self, operation: str, file: str, name: str, values: object, path: str = ""
    ) -> None:
        self._operation, self._file, self._name, self._path = operation, file, name, path
        if not isinstance(values, dict):
            raise self.refusal("be an object", shown(values))
        self.values: dict[str, Any] = values

    def part(self, key: str) -> "Section":
        return self._child(self._path + key, self.values.get(key))

    def parts(self, key: str) -> Iterator["Section"]:
        """The entries of an object whose keys are the file's own."""
        whole = self.part(key)
        if not whole.values:
            raise whole.refusal("be an object that is not empty", "{}")
        for name, values in whole.values.items():
            yield self._child(f"{whole._name}[{shown(name)}]", values)

    def choice(self, key: str, allowed: Sequence[Any], default: Any = None, why: str = "") -> Any:
        """The entry of ``allowed`` itself, so that 4.0 comes back as 4."""
        if (value := self.values.get(key, default)) not in allowed:
            rule = f"be {' or '.join(map(str, allowed))}{why}"
            raise self.refusal(rule, shown(value), self._path + key)
        return allowed[allowed.index(value)]

    def only(self, known: Collection[str]) -> "Section":
        """Any other key must be empty, since it may change the numbers."""
        for key, value in self.values.items():
            if value and key not in known:
                got = f"{shown(key)}: {shown(value)}"
                raise self.refusal("have only keys that evenmoe knows", got)
        return self

    def refusal(self, rule: str, got: str, name: str = "") -> ValueError:
        place = f"{name or self._name} in {self._file}"
        return ValueError(error_message(self._operation, place, rule, got))

    def _child(self, name: str, values: object) -> "Section":
        return Section(self._operation, self._file, name, values, name + ".")
