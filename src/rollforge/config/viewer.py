"""The settings of the viewer."""

from rollforge.config.base import PathString, Settings, define_setting


class ViewSettings(Settings):
    """The settings of `view`."""

    export: PathString | None = define_setting(
        None, "Write a self-contained HTML report to this file instead of starting a server."
    )
    port: int = define_setting(0, "The port to listen on, at 127.0.0.1. Default: a free port.", ge=0, le=65535)
    open: bool | None = define_setting(
        None, "Open the page in a browser. Default: only from a terminal in a desktop session."
    )
