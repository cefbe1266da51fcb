"""The commands, flags, spec keys and signatures of each release are still there.

`interface.txt` has a line for each. A line is removed only with an entry in CHANGELOG.md. To write the file again:

    python -P tests/release/test_interface.py
"""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer.main
from pydantic import BaseModel

from recordmill.pipeline.cli import app
from recordmill.schemas import Spec

PACKAGES = ("schemas", "transforms", "pipeline", "loaders")
LISTED = Path(__file__).with_name("interface.txt")


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        yield from (f"command {name}: argument {index}" for index in range(len(arguments)))
        for option in (each for each in command.params if each not in arguments):
            default = "required" if option.required else f"= {option.default!r}"
            for flag in option.opts + option.secondary_opts:
                yield f"command {name}: {flag} {default}"


def spec_keys():
    """Yield each key of the spec and each of its fixed choices, by the path that a user writes."""
    schema = Spec.model_json_schema()

    def resolve(reference):
        return schema["$defs"][reference.rpartition("/")[2]]

    def walk(node, path):
        if "$ref" in node:
            node = resolve(node["$ref"])
        for choice in node.get("enum", [node["const"]] if "const" in node else ()):
            yield f"spec {path} = {choice}"
        for key, value in node.get("properties", {}).items():
            child = f"{path}.{key}".lstrip(".")
            yield f"spec {child}"
            yield from walk(value, child)
        for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
            if isinstance(node.get(keyword), dict):
                yield from walk(node[keyword], path + suffix)
        for alternative in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from walk(alternative, path)
        # Which format takes which key is listed once, for the main source.
        if path == "source" and "discriminator" in node:
            for name, reference in node["discriminator"]["mapping"].items():
                yield from (f"spec source.{key} for {name}" for key in resolve(reference)["properties"])

    return walk(schema, "")


def parameters(name, function):
    yield f"python {name}"
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self":
            position = "keyword" if parameter.kind == parameter.KEYWORD_ONLY else index
            default = "required" if parameter.default is parameter.empty else f"= {parameter.default!r}"
            yield f"python {name}: {position} {parameter.name} {default}"


def members(name, kind):
    yield f"python {name}"
    if issubclass(kind, BaseModel):
        yield from (f"python {name}.{field}" for field in kind.model_fields)
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"python {name}.{field.name}" for field in dataclasses.fields(kind))
    for member, value in vars(kind).items():
        if isinstance(value, property):
            yield f"python {name}.{member}"
        elif inspect.isfunction(value) and (member == "__init__" or not member.startswith("_")):
            yield from parameters(f"{name}.{member}", value)


def python_names():
    for package in PACKAGES:
        module = importlib.import_module(f"recordmill.{package}")
        for name in module.__all__:
            value = getattr(module, name)
            yield from (members if inspect.isclass(value) else parameters)(f"{package}.{name}", value)


def interface():
    return {*commands(), *spec_keys(), *python_names()}


def test_nothing_released_is_gone_or_changed():
    assert sorted(set(LISTED.read_text().splitlines()) - interface()) == []


def test_every_addition_is_listed():
    assert sorted(interface() - set(LISTED.read_text().splitlines())) == []


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(interface())))
