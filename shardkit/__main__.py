"""Runs the `shardkit` command, as `python -m shardkit`."""

import sys

from shardkit.cli import main

sys.exit(main())
