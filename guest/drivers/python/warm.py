"""warm.py [--data]: an initialised Python that forks spares, each of which stands in for one `python3` command."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(0, os.path.dirname(os.path.realpath(__file__)))
    from _thaw import imports, server

    imports.withdraw_driver()
    # Only a spare returns from here, so that the user's code runs on a shallow stack.
    server.serve(with_data=sys.argv[1:] == ["--data"]).run()
