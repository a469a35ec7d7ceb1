"""The settings of `export` for a language model."""

from typing import Literal

from rollforge.config.base import Settings, define_setting


class ModelExportSettings(Settings):
    """The settings of `export` for a language model."""

    command = "export"

    save_dtype: Literal["bfloat16", "float32"] = define_setting("bfloat16", "The dtype of the exported weights.")
    resize_embeddings: bool = define_setting(
        False, "Add rows to the embeddings and the LM head for the tokens that were added to the tokenizer."
    )
