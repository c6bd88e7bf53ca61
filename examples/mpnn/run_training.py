"""Train a message-passing network on simulated chips. See docs/guides/graph-networks.md."""

import sys

from mpnn.flags import main

if __name__ == "__main__" and (status := main(sys.argv[1:])):
    sys.exit(status)
