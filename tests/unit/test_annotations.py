"""Python 3.14 evaluates an annotation when it is first read, by which time its class has all its names."""

import ast

from tests.support.cli import REPOSITORY


def shadowed(source):
    """The names that a class both defines and uses in a field's annotation."""
    for kind in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ClassDef)):
        fields = [each for each in kind.body if isinstance(each, ast.AnnAssign)]
        methods = [each for each in kind.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
        own = {each.target.id for each in fields} | {each.name for each in methods}
        used = {
            node.id for each in fields for node in ast.walk(each.annotation) if isinstance(node, ast.Name)
        }
        yield from (f"{kind.name}.{name}" for name in sorted(own & used))


def test_a_field_named_like_the_module_of_its_type_is_found():
    assert list(shadowed("class Spec:\n    wheels: list[wheels.Wheel]")) == ["Spec.wheels"]


def test_no_class_hides_a_name_from_its_own_fields():
    sources = (REPOSITORY / "sbx").rglob("*.py")
    assert [name for path in sources for name in shadowed(path.read_text())] == []
