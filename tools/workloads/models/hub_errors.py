"""Why the Hugging Face hub did not give a file, in words that say what to do."""

import os
from collections.abc import Iterator

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"
_OR_FOLDER = "or download the model elsewhere and give hf:FOLDER."


def explain_hub_error(error: BaseException, source: str) -> str | None:
    """Explain a refusal by the hub or a failure to reach it. Other errors give None."""
    from huggingface_hub import constants, errors

    if os.path.isdir(source):
        return None
    chain = list(_causes(error))

    def has(*kinds: type[BaseException]) -> bool:
        return any(isinstance(each, kinds) for each in chain)

    statuses = {getattr(getattr(each, "response", None), "status_code", None) for each in chain}
    if has(errors.GatedRepoError) or "gated repo" in str(error):
        return f"it is gated. Ask for access at https://huggingface.co/{source}; then {_LOG_IN}."
    if has(errors.HFValidationError):
        return None
    if has(errors.RepositoryNotFoundError) or statuses & {401, 403}:
        return (
            "the hub shows you no such model, and no folder has that name. Check the spelling; "
            f"if the model is private or gated, {_LOG_IN}."
        )
    if constants.HF_HUB_OFFLINE or has(errors.OfflineModeIsEnabled):
        return (
            "the hub cannot be reached in offline mode, and the cache lacks it. Unset "
            f"HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, {_OR_FOLDER}"
        )
    is_down = any(status == 429 or status >= 500 for status in statuses if isinstance(status, int))
    # The client's transport errors are known by name, since its HTTP library has changed.
    is_cut = any(kind.__name__ == "TransportError" for each in chain for kind in type(each).__mro__)
    if is_down or is_cut or has(errors.LocalEntryNotFoundError, ConnectionError, TimeoutError):
        return (
            f"the hub cannot be reached at {constants.ENDPOINT}, and the cache lacks it. Check "
            f"the connection and try again, {_OR_FOLDER}"
        )
    return None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
