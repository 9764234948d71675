"""Files on Hugging Face, named as in "hf:distilbert/distilgpt2", with an optional @revision."""

from typing import Any

from minnet.errors import DataError, require

HUB = "hf:"


def on_this_machine(name: Any, file: str, failure: type[DataError] = DataError) -> Any:
    """For such a name, the path of that file in the library's cache. Any other stays as it is."""
    if not (isinstance(name, str) and name.startswith(HUB)):
        return name
    hub = require("huggingface_hub", "hub", f"reading {name}")
    repository, _, revision = name.removeprefix(HUB).partition("@")
    try:
        return hub.hf_hub_download(repository, file, **({"revision": revision} if revision else {}))
    except Exception as error:  # the library's own, or those of whichever HTTP client it uses
        raise failure(
            f"{file} cannot be fetched from {name} ({str(error).strip():.300}). Check "
            "the name and the connection, or download the file and give its path."
        ) from error
