"""Parser for the --kafka-config file: librdkafka's `key=value` lines, as used by confluent-kafka and kcat."""

import configparser
import re
from pathlib import Path

from poiformer.errors import InvalidOptionError


class ConfigFile:
    """Each `pop_*` method removes its key, so that `unread_entries` ends up with the keys that have no effect.

    Values may be secrets, so no error message contains one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        parser = configparser.ConfigParser(delimiters="=", interpolation=None, strict=False)
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
            parser.read_string("\n".join(["[kafka]", *map(str.strip, lines)]))
        except configparser.Error, UnicodeDecodeError:  # their messages quote the line, which may contain a password
            raise InvalidOptionError(f"{path} must contain key=value lines in UTF-8") from None
        self.unread_entries = {key: value for section in parser.sections() for key, value in parser.items(section)}
        if not all(re.fullmatch(r"[\w.-]+", key) for key in self.unread_entries):
            raise InvalidOptionError(f"{path} must contain key=value lines in UTF-8")

    def pop_optional(self, key: str) -> str | None:
        return self.unread_entries.pop(key, None)

    def pop_required(self, key: str, required_by: str) -> str:
        value = self.pop_optional(key)
        if not value:
            raise self.build_error(f"{required_by} requires {key}")
        return value

    def pop_choice(self, key: str, choices: tuple[str, ...], default: str = "") -> str:
        """Return the element of `choices` that equals the value of `key`, ignoring case."""
        value = self.unread_entries.pop(key, default).casefold()
        for choice in choices:
            if choice.casefold() == value:
                return choice
        raise self.build_error(f"{key} must be one of {', '.join(filter(None, choices))}")

    def build_error(self, message: str) -> InvalidOptionError:
        return InvalidOptionError(f"{self.path}: {message}")
