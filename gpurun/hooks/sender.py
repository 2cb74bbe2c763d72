"""The program that calls Apprise. It has a process of its own, because Apprise is large and a server can hang."""

import json
import logging
import sys

import apprise


def main() -> None:
    """Read the URLs and a message from stdin. Without a message, only check the URLs. Problems go to stderr."""
    order = json.load(sys.stdin)
    asset = apprise.AppriseAsset(app_id="gpurun", app_desc="gpurun", interpret_emojis=False, interpret_escapes=False)
    services = apprise.Apprise(asset=asset)
    for number, url in enumerate(order["urls"], 1):
        if not services.add(url):  # Apprise's own explanation may quote the URL.
            sys.exit(f"Apprise does not accept {'the URL' if len(order['urls']) == 1 else f'URL number {number}'}")
    if message := order.get("message"):
        logging.basicConfig(level=logging.WARNING, format="%(message)s")
        is_sent = services.notify(message["body"], message["title"], message["kind"], apprise.NotifyFormat.TEXT)
        sys.exit(0 if is_sent else 1)
