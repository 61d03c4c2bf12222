"""The built-in models. Each is one file, named as in the config, that defines `Model` and any `Options` of its own.

A model maps embeddings [rows, fields, dim] to one logit for each row. The network adds the linear part. In the
equations, e_i is field i's embedding [rows, dim], and x0 is all of them concatenated [rows, fields * dim].

Importing this package does not import torch.
"""

import ast
import pkgutil
from pathlib import Path
from typing import Any

from clickcross.train.options import ModelOptions

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))
FILES = [Path(__file__).with_name(f"{name}.py") for name in NAMES]
# A config can name these only if it has a sequence that attention pools.
NEED_ATTENTION = ("din",)


def read_options_class(path: Path) -> type[ModelOptions] | None:
    """Returns the `Options` class of a model's file, or None if it has none.

    Every command validates the config, and torch takes seconds to import. So the file is not imported: only the
    class statement is run, with the imports that it uses. The class can therefore refer to imported names alone.
    """
    source = path.read_text(encoding="utf-8")
    if "\nclass Options(" not in source:
        return None
    statements = ast.parse(source).body
    (definition,) = (node for node in statements if isinstance(node, ast.ClassDef) and node.name == "Options")
    used = {node.id for node in ast.walk(definition) if isinstance(node, ast.Name)}
    imports = [
        node
        for node in statements
        if isinstance(node, ast.Import | ast.ImportFrom)
        and any((alias.asname or alias.name) in used for alias in node.names)
    ]
    namespace: dict[str, Any] = {"__name__": f"{__name__}.{path.stem}"}
    exec(compile(ast.Module([*imports, definition], []), path, "exec"), namespace)
    return namespace["Options"]
