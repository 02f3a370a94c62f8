"""A Griffe extension for the reference, where a class describes its attributes in its own docstring."""

from typing import Any

import griffe


class DescribedAttributes(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if "TypedDict" in map(str, cls.bases) and cls.docstring:
            # Its keys become keywords in the signatures that unpack it, and take these words along.
            for section in cls.docstring.parse("google"):
                if isinstance(section, griffe.DocstringSectionAttributes):
                    for key in section.value:
                        cls[key.name].docstring = griffe.Docstring(key.description)
        elif "__init__" in cls.members:
            # Otherwise every assignment in __init__ gets an empty entry.
            for name, member in list(cls.members.items()):
                if not member.is_alias and not member.docstring and member.labels == {"instance-attribute"}:
                    del cls.members[name]
