from tool.core import value
