import re
from pathlib import Path


def example(folder):
    """The Python in an export's README, ready to run."""
    return (
        f"folder = {str(folder)!r}\n"
        + re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text("utf-8"), re.DOTALL)[1]
    )
