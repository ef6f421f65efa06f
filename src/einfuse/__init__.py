"""A tensor compiler for Einstein expressions and whole models. What is not exported here is private."""

from einfuse import ops
from einfuse._api.compile import compile
from einfuse._api.module import Kernel, Module
from einfuse._base.errors import Error

__all__ = ["Error", "Kernel", "Module", "compile", "ops"]
