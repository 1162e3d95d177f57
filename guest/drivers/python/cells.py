"""A stateful interpreter that runs the cells it is sent."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
    from _thaw import channel, imports, interpreter

    imports.withdraw_driver()
    interpreter.Interpreter(channel.Channel()).serve()
