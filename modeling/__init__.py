"""The config and the model. Every file here but this one travels to the Hub, and needs only torch and transformers."""

from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM
from transformers.pipelines import PIPELINE_REGISTRY

from .configuration_postnorm import TASK, PostNormConfig
from .modeling_postnorm import PostNormForConditionalGeneration, PostNormModel
from .pipeline_postnorm import PostNormPipeline
from .presets import PRESETS

__all__ = ["PRESETS", "PostNormConfig", "PostNormForConditionalGeneration", "PostNormModel", "PostNormPipeline"]

AutoConfig.register(PostNormConfig.model_type, PostNormConfig, exist_ok=True)
AutoModel.register(PostNormConfig, PostNormModel, exist_ok=True)
AutoModelForSeq2SeqLM.register(PostNormConfig, PostNormForConditionalGeneration, exist_ok=True)
PIPELINE_REGISTRY.register_pipeline(TASK, PostNormPipeline, pt_model=AutoModelForSeq2SeqLM, type="text")
