"""Prints a Rust module that compiles only while the `paceline` crate keeps today's documented interface.

It reads rustdoc's JSON, which leaves out hidden items. docs/compatibility.md has the commands.

Each item is used through its public path, as a user's program would use it. So an item may move to
another module or crate and be re-exported, and additions pass.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

Json = Any
# Where an item is defined, such as ("paceline_device", "error", "Error").
Origin = tuple[str, ...]

FORMAT_VERSION = 57
# The compiler implements these, and stable Rust cannot name them.
UNSTABLE_TRAITS = {"Freeze", "StructuralPartialEq", "TrivialClone", "UnsafeUnpin"}
PRELUDE = {"Box", "Option", "String", "Vec", "AsRef", "Clone", "Copy", "Default", "Eq", "Fn", "FnMut", "FnOnce"}
PRELUDE |= {"From", "Into", "Iterator", "Ord", "PartialEq", "PartialOrd", "Send", "Sized", "Sync", "Unpin"}


class NotPublic(Exception):
    """A type or trait that has no documented path in `paceline` or in the standard library."""


def tagged(node: Json) -> tuple[str, Json]:
    """The variant and the content of one of rustdoc's enums."""
    return (node, None) if isinstance(node, str) else next(iter(node.items()))


def angled(parts: list[str]) -> str:
    return f"<{', '.join(parts)}>" if parts else ""


class Crate:
    """One file of rustdoc's JSON."""

    def __init__(self, path: Path) -> None:
        self.json = json.loads(path.read_text())
        if self.json["format_version"] != FORMAT_VERSION:
            sys.exit(f"{path} has format {self.json['format_version']}; Rust 1.95 writes format {FORMAT_VERSION}")

    def item(self, number: int) -> Json:
        return self.json["index"][str(number)]

    def origin(self, number: int) -> Origin:
        return tuple(self.json["paths"][str(number)]["path"])

    def public_paths(self, module: int, prefix: str) -> Iterator[tuple[Origin, str]]:
        """The origin and the public path of each item in `module` and below it."""
        for number in self.item(module)["inner"]["module"]["items"]:
            item = self.item(number)
            kind, inner = tagged(item["inner"])
            if kind == "module":
                yield from self.public_paths(number, f"{prefix}::{item['name']}")
            elif kind == "use":
                yield self.origin(inner["id"]), f"{prefix}::{inner['name']}"
            else:
                yield self.origin(number), f"{prefix}::{item['name']}"


@dataclass(frozen=True)
class Syntax:
    """Writes one crate's types and bounds as Rust, with public paths."""

    crate: Crate
    public: dict[Origin, str]
    # What to write for `Self` and other generic parameters, and under "'_" for an elided lifetime.
    names: dict[str, str] = field(default_factory=dict)

    def naming(self, names: dict[str, str]) -> "Syntax":
        return replace(self, names=self.names | names)

    def path(self, node: Json, constraints: tuple[str, ...] = ()) -> str:
        origin = self.crate.origin(node["id"])
        if origin in self.public:
            name = self.public[origin]
        elif origin[-1] == "DynClone":
            name = "Clone"  # It is how a user gets that trait.
        elif origin[0] in ("core", "alloc", "std") and origin[-1] not in UNSTABLE_TRAITS:
            name = origin[-1] if origin[-1] in PRELUDE else f"std::{origin[1]}::{origin[-1]}"
        else:
            raise NotPublic("::".join(origin))
        kind, inner = tagged(node["args"] or {"angle_bracketed": {"args": [], "constraints": []}})
        if kind == "parenthesized":
            result = f" -> {self.type(inner['output'])}" if inner["output"] else ""
            return f"{name}({', '.join(map(self.type, inner['inputs']))}){result}"
        fixed = [f"{it['name']} = {self.type(it['binding']['equality']['type'])}" for it in inner["constraints"]]
        return name + angled([*map(self.type, inner["args"]), *fixed, *constraints])

    def type(self, node: Json) -> str:
        match tagged(node):
            case "type", inner:
                return self.type(inner)
            case "primitive" | "generic" | "lifetime", name:
                return self.names.get(name) or name
            case "resolved_path", path:
                return self.path(path)
            case "tuple", parts:
                return f"({', '.join(map(self.type, parts))}{',' * (len(parts) == 1)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "borrowed_ref", reference:
                lifetime, target = reference["lifetime"] or self.names.get("'_"), self.type(reference["type"])
                target = f"({target})" if target.startswith(("dyn ", "impl ")) and " + " in target else target
                return f"&{f'{lifetime} ' if lifetime else ''}{'mut ' * reference['is_mutable']}{target}"
            case "impl_trait", bounds:
                return f"impl {self.bounds(bounds)}"
            case "dyn_trait", inner:
                parts = [self.path(it["trait"]) for it in inner["traits"]] + [inner["lifetime"]]
                return f"dyn {' + '.join(filter(None, parts))}"
        raise NotImplementedError(node)

    def bounds(self, bounds: Json) -> str:
        def one(kind: str, inner: Json) -> str:
            if kind == "trait_bound":
                return "?" * (inner["modifier"] == "maybe") + self.path(inner["trait"])
            return f"use<{', '.join(tagged(it)[1] for it in inner)}>" if kind == "use" else inner

        return " + ".join(one(*tagged(bound)) for bound in bounds)

    def generics(self, *scopes: Json) -> tuple[list[str], str]:
        """The parameters of all `scopes` with their bounds, and their `where` clause."""
        parameters, predicates = [], []
        for scope in scopes:
            for name, kind, inner in named_parameters(scope):
                if kind == "const":
                    parameters.append(f"const {name}: {self.type(inner['type'])}")
                else:
                    bounds = " + ".join(inner["outlives"]) if kind == "lifetime" else self.bounds(inner["bounds"])
                    parameters.append(f"{name}: {bounds}" if bounds else name)
            for it in (predicate["bound_predicate"] for predicate in scope["where_predicates"]):
                predicates.append(f"{self.type(it['type'])}: {self.bounds(it['bounds'])}")
        return parameters, f" where {', '.join(predicates)}" if predicates else ""


def named_parameters(generics: Json) -> list[tuple[str, str, Json]]:
    """The name, kind and details of each generic parameter, but not of an `impl Trait` argument."""
    parameters = [(it["name"], *tagged(it["kind"])) for it in generics["params"]]
    return [(name, kind, inner) for name, kind, inner in parameters if not inner.get("is_synthetic")]


def check(parameters: list[str], rest: str, const: bool = False) -> str:
    """A function that is compiled and never called, in a scope of its own."""
    parameters = sorted(parameters, key=lambda parameter: not parameter.startswith("'"))
    return f"const _: () = {{ {'const ' * const}fn check{angled(parameters)}{rest} }};"


def call(syntax: Syntax, path: str, function: Json, *outer: Json, this: tuple[str, ...] = ()) -> str:
    """Calls the function from one that has its released signature."""
    parameters, where = syntax.generics(*outer, function["generics"])
    inputs, output = function["sig"]["inputs"], function["sig"]["output"]
    names = ["this" if name == "self" else name if name.isidentifier() else "pattern" for name, _ in inputs]
    types = [syntax.type(kind) for _, kind in inputs]
    # A method's result borrows from `self`. A free function has to spell that out.
    borrows = names[:1] == ["this"] and types[0].startswith("&") and not types[0].startswith("&'")
    returned = syntax.naming({"'_": "'this"}) if borrows else syntax
    result = f" -> {returned.type(output)}" if output else ""
    if "'this" in result:
        parameters, types[0] = ["'this", *parameters], f"&'this {types[0][1:]}"
    explicit = angled([name for name, kind, _ in named_parameters(function["generics"]) if kind != "lifetime"])
    body = f"{path}{'::' * bool(explicit)}{explicit}({', '.join(names)})"
    body = f"unsafe {{ {body} }}" if function["header"]["is_unsafe"] else body
    arguments = ", ".join(f"{name}: {kind}" for name, kind in zip(names, types, strict=True))
    return check([*this, *parameters], f"({arguments}){result}{where} {{ {body} }}", function["header"]["is_const"])


def fields_of(syntax: Syntax, shape: Json) -> tuple[dict[str, str], str, bool]:
    """The public fields' types by name, a pattern that binds them, and whether there are no others."""
    kind, inner = tagged(shape)
    if inner is None:
        return {}, "", True
    numbers = inner if kind == "tuple" else inner["fields"]
    items = [syntax.crate.item(number) for number in numbers if number is not None]
    types = {item["name"]: syntax.type(item["inner"]["struct_field"]) for item in items}
    if kind == "tuple":
        return types, f"({', '.join(f'field_{name}' for name in types)})", None not in numbers
    return types, f" {{ {', '.join(f'{name}: field_{name}' for name in types)} }}", not inner["has_stripped_fields"]


def data_type(syntax: Syntax, path: str, item: Json) -> Iterator[str]:
    """Reads and writes each field, makes each value that users can make, and matches each variant."""
    kind, inner = tagged(item["inner"])
    parameters, where = syntax.generics(inner["generics"])
    this = path + angled([name for name, _, _ in named_parameters(inner["generics"])])
    cases = [(path, item)]
    if kind == "enum":
        cases = [(f"{path}::{variant['name']}", variant) for variant in map(syntax.crate.item, inner["variants"])]
    arms = []
    for name, case in cases:
        types, pattern, complete = fields_of(syntax, tagged(case["inner"])[1]["kind"])
        if complete and "non_exhaustive" not in case["attrs"]:
            arguments = ", ".join(f"field_{key}: {value}" for key, value in types.items())
            yield check(parameters, f"({arguments}) -> {this}{where} {{ {name}{pattern} }}")
        pattern = "".join(f"{key}: field_{key}, " for key in types)
        uses = "".join(f"let _: &mut {value} = field_{key}; " for key, value in types.items())
        arms.append(f"\n    {name} {{ {pattern}.. }} => {{ {uses}}}")
    if kind == "enum" and ("non_exhaustive" in item["attrs"] or inner["has_stripped_variants"]):
        arms.append("\n    _ => {}")
    yield check(parameters, f"(this: &mut {this}){where} {{ match this {{{''.join(arms)}\n}} }}")


def trait(syntax: Syntax, path: str, inner: Json) -> Iterator[str]:
    """Calls each method, and implements the trait with its required methods, and again with all."""
    methods = {item["name"]: item["inner"]["function"] for item in map(syntax.crate.item, inner["items"])}
    for name, method in methods.items():
        sized = "" if "Self: Sized" in syntax.generics(method["generics"])[1] else " + ?Sized"
        this = (f"This: {path}{sized}",)
        yield call(syntax.naming({"Self": "This"}), f"<This as {path}>::{name}", method, this=this)
    if inner["is_dyn_compatible"]:
        yield check([], f"(_: &dyn {path}) {{}}")
    supertraits = syntax.bounds(inner["bounds"])
    if implied := [it for it in supertraits.split(" + ") if it not in ("", "Clone")]:
        yield check([f"This: {path}"], f"() {{ {requirement('This', implied)} }}")
    for required_only in (True, False):
        # `Mine<T>` has the released supertraits and no other trait, so a new supertrait fails.
        lines = [f"const _: () = {{ struct Mine<T>(T); impl<T> {path} for Mine<T> where Self: {supertraits} {{"]
        if "Clone" in supertraits:
            lines[0] = lines[0].replace("struct", "#[derive(Clone)] struct")
        for name, method in methods.items():
            if not (required_only and method["has_body"]):
                lines.append(f"    {stub(syntax, name, method)}")
        yield "\n".join([*lines, "} };"])


def stub(syntax: Syntax, name: str, method: Json) -> str:
    parameters, where = syntax.generics(method["generics"])
    inputs, output = method["sig"]["inputs"], method["sig"]["output"]
    arguments = ", ".join(f"{'self' if key == 'self' else '_'}: {syntax.type(kind)}" for key, kind in inputs)
    result = f" -> {syntax.type(output)}" if output else ""
    return f"fn {name}{angled(parameters)}({arguments}){result}{where} {{ unimplemented!() }}"


def requirement(this: str, bounds: list[str]) -> str:
    return f"fn implements<T: ?Sized + {' + '.join(bounds)}>() {{}} implements::<{this}>()"


def alias(syntax: Syntax, path: str, inner: Json) -> Iterator[str]:
    """Equates it with its definition, with every parameter given and with the defaults."""
    parameters = named_parameters(inner["generics"])
    defaults = {name: syntax.type(details["default"]) for name, _, details in parameters if details.get("default")}
    for left_out in ({}, defaults):
        given = [name for name, _, _ in parameters if name not in left_out]
        yield check(given, f"(this: {path}{angled(given)}) -> {syntax.naming(left_out).type(inner['type'])} {{ this }}")


def definition(syntax: Syntax, path: str, item: Json) -> Iterator[str]:
    match tagged(item["inner"]):
        case "function", inner:
            yield call(syntax, path, inner)
        case "struct" | "enum", _:
            yield from data_type(syntax, path, item)
        case "trait", inner:
            yield from trait(syntax, path, inner)
        case "type_alias", inner:
            yield from alias(syntax, path, inner)
        case "constant", inner:
            yield f"const _: {syntax.type(inner['type'])} = {path};"
        case kind, _:
            raise NotImplementedError(f"{path} is a {kind}")


def associated_type(syntax: Syntax, item: Json) -> str:
    try:
        return f"{item['name']} = {syntax.type(item['inner']['assoc_type']['type'])}"
    except NotPublic:
        # An error that users cannot name, they can still pass on with `?`.
        assert item["name"] in ("Err", "Error"), item
        return f"{item['name']}: std::error::Error + Send + Sync + 'static"


def implementations(syntax: Syntax) -> Iterator[str]:
    """The methods and traits of the public types, auto traits included, and the public traits' implementations."""
    traits: dict[tuple[str, tuple[str, ...], str], list[str]] = {}
    for block in (item["inner"].get("impl") for item in syntax.crate.json["index"].values()):
        if not block or block["blanket_impl"] or block["is_negative"]:
            continue
        members = [syntax.crate.item(number) for number in block["items"]]
        try:
            this = syntax.type(block["for"])
            inside = syntax.naming({"Self": this})
            parameters, where = inside.generics(block["generics"])
            types = tuple(associated_type(inside, it) for it in members if "assoc_type" in it["inner"])
            bound = block["trait"] and inside.path(block["trait"], types)
        except NotPublic:
            continue
        if bound and "paceline::" in this + bound:
            traits.setdefault((this, tuple(parameters), where), []).append(bound)
        for member in [] if bound else members:
            path = f"<{this}>::{member['name']}"
            if constant := member["inner"].get("assoc_const"):
                yield f"const _: {inside.type(constant['type'])} = {path};"
            else:
                yield call(inside, path, member["inner"]["function"], block["generics"])
    for (this, generic, where), bounds in traits.items():
        yield check(list(generic), f"(){where} {{ {requirement(this, sorted(bounds))} }}")


def main() -> None:
    crates = {path.stem: Crate(path) for path in sorted(Path(sys.argv[1]).glob("paceline*.json"))}
    library = crates["paceline"]
    paths = sorted(library.public_paths(library.json["root"], "paceline"), key=lambda pair: pair[1])
    public = dict(paths)
    print("//! Written by `tools/released_interface.py` at the release. Do not edit it.")
    for origin, path in paths:
        crate = crates[origin[0]]
        number = next(key for key, it in crate.json["paths"].items() if tuple(it["path"]) == origin)
        print(f"\n// {path}", *definition(Syntax(crate, public), path, crate.item(number)), sep="\n")
    print("\n// Methods, constants and implemented traits.")
    lines = {line for crate in crates.values() for line in implementations(Syntax(crate, public))}
    print(*sorted(lines, key=lambda line: (line.rpartition("<paceline::")[2], line)), sep="\n")


if __name__ == "__main__":
    main()
