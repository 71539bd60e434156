"""Runs the server and the sites whose folders are named, as threads, so that PyTorch is imported only once."""

import os
import sys
import threading
from pathlib import Path

from fedveil.config import load
from fedveil_client.daemon.run import run_site
from fedveil_client.settings import SiteSettings
from fedveil_server.app import run_server
from fedveil_server.settings import ServerSettings

server, *sites = map(Path, sys.argv[1:])
threading.Thread(target=run_server, args=[load(ServerSettings, server / "server.toml")]).start()
for site in sites:
    threading.Thread(target=run_site, args=[load(SiteSettings, site / "site.toml")]).start()
# The test holds the other end, so this cannot outlive it.
sys.stdin.read()
os._exit(0)
