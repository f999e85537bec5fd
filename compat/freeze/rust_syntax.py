"""Turns the types and generics of rustdoc's JSON back into Rust."""

from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]


class Printer:
    def __init__(self, doc: Json, public: dict[str, str]) -> None:
        """`public` maps the definitions of this project's items to the paths that users write."""
        self.paths, self.public = doc["paths"], public
        self.self_type = "Self"

    def definition(self, id: int) -> str:
        return "::".join(self.paths[str(id)]["path"])

    def path(self, path: Json) -> str:
        definition = self.definition(path["id"])
        crate, *modules, name = definition.split("::")
        if crate.startswith("fp8_"):
            # No user can name what is missing here, and neither can the program.
            full = self.public[definition]
        elif crate in ("core", "alloc", "std"):
            full = f"std::{modules[0]}::{name}"
        else:
            full = f"{crate}::{name}"
        return full + self.generic_arguments(path["args"])

    def generic_arguments(self, args: Json | None) -> str:
        if not args:
            return ""
        if call := args.get("parenthesized"):
            output = " -> " + self.type(call["output"]) if call["output"] else ""
            return f"({', '.join(map(self.type, call['inputs']))}){output}"
        parts = [
            arg.get("lifetime")
            or (self.type(arg["type"]) if "type" in arg else arg["const"]["expr"])
            for arg in args["angle_bracketed"]["args"]
        ]
        for constraint in args["angle_bracketed"]["constraints"]:
            parts.append(
                f"{constraint['name']} = {self.type(constraint['binding']['equality']['type'])}"
            )
        return f"<{', '.join(parts)}>" if parts else ""

    def type(self, type: Json) -> str:
        [(kind, inner)] = type.items()
        match kind:
            case "resolved_path":
                return self.path(inner)
            case "primitive" | "generic":
                return self.self_type if inner == "Self" else str(inner)
            case "tuple":
                return f"({''.join(self.type(part) + ', ' for part in inner).removesuffix(' ')})"
            case "slice":
                return f"[{self.type(inner)}]"
            case "array":
                return f"[{self.type(inner['type'])}; {inner['len']}]"
            case "raw_pointer":
                return f"*{'mut' if inner['is_mutable'] else 'const'} {self.type(inner['type'])}"
            case "borrowed_ref":
                lifetime = inner["lifetime"] or "'_"
                return f"&{lifetime} {'mut ' * inner['is_mutable']}{self.type(inner['type'])}"
            case "dyn_trait":
                traits = [self.path(bound["trait"]) for bound in inner["traits"]]
                return f"(dyn {' + '.join(filter(None, [*traits, inner['lifetime']]))})"
            case "impl_trait":
                return (
                    f"(impl {self.bounds(inner)})"
                    if len(inner) > 1
                    else f"impl {self.bounds(inner)}"
                )
        raise NotImplementedError(type)

    def bound(self, bound: Json) -> str:
        if trait := bound.get("trait_bound"):
            return ("?" if trait["modifier"] == "maybe" else "") + self.path(trait["trait"])
        if "use" in bound:
            return f"use<{', '.join(name for arg in bound['use'] for name in arg.values())}>"
        return str(bound.get("outlives") or bound["text"])

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def is_nameable(self, bound: Json) -> bool:
        """False for the private trait that seals a public one."""
        if trait := bound.get("trait_bound"):
            definition = self.definition(trait["trait"]["id"])
            return definition in self.public or not definition.startswith("fp8_")
        return False

    def generics(self, scopes: list[Json]) -> tuple[str, str]:
        """The parameters and the `where` clause of nested scopes, as those of one function."""
        lifetimes, others, clauses = [], [], []
        for scope in scopes:
            for parameter in declared(scope):
                name, [(kind, inner)] = parameter["name"], parameter["kind"].items()
                if kind == "lifetime":
                    lifetimes.append(": ".join([name, *inner["outlives"]]))
                elif kind == "const":
                    others.append(f"const {name}: {self.type(inner['type'])}")
                else:
                    others.append(f"{name}: {self.bounds(inner['bounds'])}".removesuffix(": "))
            for predicate in scope["where_predicates"]:
                inner = predicate["bound_predicate"]
                clauses.append(f"{self.type(inner['type'])}: {self.bounds(inner['bounds'])}")
        parameters = ", ".join(lifetimes + others)
        return parameters and f"<{parameters}>", " where " * bool(clauses) + ", ".join(clauses)

    def arguments(self, generics: Json, lifetimes: bool = True) -> str:
        names = [p["name"] for p in declared(generics) if lifetimes or "lifetime" not in p["kind"]]
        return f"<{', '.join(names)}>" if names else ""

    def lifetime(self, name: str) -> Json:
        return scope_of(name, {"lifetime": {"outlives": []}})

    def implementor(self, name: str, trait: str) -> Json:
        return scope_of(name, {"type": {"bounds": [{"text": trait}]}})


def scope_of(name: str, kind: Json) -> Json:
    return {"params": [{"name": name, "kind": kind}], "where_predicates": []}


def declared(generics: Json) -> list[Json]:
    """The parameters, less those that stand for an `impl Trait` argument."""
    return [p for p in generics["params"] if not p["kind"].get("type", {}).get("is_synthetic")]
