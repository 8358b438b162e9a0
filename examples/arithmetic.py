"""A calculator that is safe to hand to a model: `--tools examples/arithmetic.py:calculate`.

With `eval`, one `9**9**9` would hold Python's lock for hours, and stall the run. A process of its
own can always be ended.
"""

import re
import subprocess
import sys

SECONDS = 2


def calculate(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and operators, such as (3 + 4) * 12 ** 2.
    """
    if not re.fullmatch(r"[0-9 .+\-*/%()]+", expression):
        raise ValueError("Use only numbers, brackets and + - * / % **.")
    command = [sys.executable, "-I", "-S", "-c", f"print({expression})"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise TimeoutError("That takes too long to work out.") from None
    except subprocess.CalledProcessError as error:
        raise ValueError(error.stderr.splitlines()[-1]) from None
    return done.stdout.strip()
