"""vLLM's limits on sampling parameters."""

MAX_STOP_STRINGS = 4
_MIN_TEMPERATURE = 0.01  # vLLM silently raises a lower one, other than 0, to this
_MAX_TEMPERATURE = 2.0


def check_vllm_temperature(name: str, temperature: float | None) -> None:
    """Raise ValueError if vLLM would reject or modify `temperature`, the value of the setting `name`."""
    if temperature and not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        raise ValueError(
            f"{name} is {temperature:g}, but vLLM samples only at temperatures from {_MIN_TEMPERATURE:g} to "
            f"{_MAX_TEMPERATURE:g}. Change it, or use --sampler builtin"
        )
