"""A sandbox as tools for OpenAI's and Anthropic's APIs, and a loop that has a model write code until it works."""

from ._solve import Attempt, Solution, solve
from ._toolbox import Toolbox, ToolOutput

__all__ = ["Attempt", "Solution", "ToolOutput", "Toolbox", "solve"]
