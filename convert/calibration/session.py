"""What every pass over a text starts with: the checks that can be made early, the tokens and the threads."""

import hashlib
import importlib.metadata
import secrets
from collections.abc import Sequence

from ggufsmith.base.context import Context
from ggufsmith.calibration.sensitivity import Surveyor, surveyed_chunks
from ggufsmith.calibration.settings import CalibrationSettings
from ggufsmith.calibration.store import Store, Survey
from ggufsmith.model.loading import Model
from ggufsmith.runner.memory import require_memory, streaming
from ggufsmith.runner.products import multiply, multiply_roughly
from ggufsmith.runner.skeleton import Skeleton
from ggufsmith.runner.text import load_tokens, tokenizer_files_of


class Session:
    def __init__(
        self, model: Model, settings: CalibrationSettings, ctx: Context, *, hessians: bool = True
    ) -> None:
        self.settings = settings
        self.ctx = ctx
        context = min(settings.context, model.count("context_length") or settings.context)
        files = tokenizer_files_of(model)
        self.ids = load_tokens(settings.text, files, tokens=settings.tokens, context=context, ctx=ctx)
        self.skeleton = Skeleton(model, settings.device, multiply_roughly if hessians else multiply)
        require_memory(self.skeleton, self.ids.size, hessians=hessians)
        model.download()

    def fingerprint(self, *more: object) -> str:
        """Changes with anything that results depend on, and every time for a source that cannot be told."""
        versions = [importlib.metadata.version(package) for package in ("ggufsmith", "torch", "transformers")]
        model = self.skeleton.model
        source = model.identity or secrets.token_hex()
        facts = (source, list(model.tensors), versions, self.settings.device, self.ids.shape, more)
        return hashlib.sha256(repr(facts).encode() + self.ids.tobytes()).hexdigest()

    def survey(self, store: Store, types: Sequence[str] = ()) -> Survey:
        """Runs the pass with gradients, unless the store has its results with costs for these types."""
        fingerprint = self.fingerprint()
        survey = store.survey(fingerprint, len(self.skeleton.layers))
        if survey is None or not set(types) <= set(survey.types):
            survey = Survey(fingerprint, list(types))
            with streaming(self.skeleton, surveyed_chunks(self.ids), self.ctx, hessians=True) as stream:
                Surveyor(stream, store, types).run(survey, self.ctx)
            store.write(survey)
        return survey
