"""Print docs/keys.md from the Settings classes: python scripts/write_keys.py > docs/keys.md"""

from qfleet.api import list_keys

HEADER = """# Keys

`make docs` generates this page from the code, and `qfleet list --keys` prints the same.
A default marked * depends on `env`, `algo` and `preset`. The value shown is the quick start's, and
[Configuration](configuration.md#defaults) has the others."""


def main() -> None:
    """Print the header, then a Markdown table for each group of config keys."""
    print(HEADER)
    for title, descriptions in list_keys().items():
        print(f"\n## {title}\n\n| Key | Default | Values | Description |\n|---|---|---|---|")
        for entry in descriptions:
            cells = f"`{entry.key}`", entry.format_default(), entry.format_valid_values(), entry.description
            print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
