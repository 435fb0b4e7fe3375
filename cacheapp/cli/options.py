"""The arguments and options that many commands share."""

import click

cache_argument = click.argument("reference", metavar="CACHE")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
purge_option = click.option("--purge", is_flag=True, help="Skip the trash, and leave no text in the index.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
