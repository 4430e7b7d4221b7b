"""A tool for `objective.tools`, and an environment for `objective.environment`. See docs/grpo.md."""

import ast
import operator
import random

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _value(node: ast.expr) -> float:
    """The model writes the expression, so it never goes to `eval`."""
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("Use only numbers, brackets and + - * /")


def calculate(expression: str) -> str:
    """Do arithmetic.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    return f"{_value(ast.parse(expression.strip(), mode='eval').body):.12g}"


class Guessing:
    """Find a number from 1 to the row's `highest`. Fewer guesses earn more."""

    def reset(self, highest: int, **row: object) -> str:
        self._secret, self._guesses, self._found = random.randint(1, highest), 0, False
        return f"Guess my number from 1 to {highest}."

    def guess(self, number: int) -> str:
        """Make a guess.

        Args:
            number: The guess.
        """
        self._guesses += 1
        self._found |= number == self._secret
        return "right" if number == self._secret else "too low" if number < self._secret else "too high"

    def get_reward(self) -> float:
        return 1 / self._guesses if self._found else 0.0
