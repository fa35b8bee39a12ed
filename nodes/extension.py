"""The pack, as ComfyUI loads it."""

from comfy_api.latest import ComfyExtension, io

from .apply_lora_stack import ApplyLoraStack
from .block_offload import BlockOffloadLoader
from .calibrate import Calibrate, CalibrateTextEncoder
from .calibration_files import LoadCalibration, SaveCalibration
from .compare import CompareModels
from .fp8_optimize import Fp8Optimize
from .load_checkpoint import LoadShardedCheckpoint
from .load_hub import LoadHubCheckpoint
from .load_text_encoder import LoadShardedTextEncoder
from .optimize_text_encoder import OptimizeTextEncoder
from .save_checkpoint import SaveCheckpoint
from .save_lora import SaveLora


class Weightlift(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            LoadShardedCheckpoint,
            ApplyLoraStack,
            Fp8Optimize,
            BlockOffloadLoader,
            LoadShardedTextEncoder,
            LoadHubCheckpoint,
            SaveCheckpoint,
            OptimizeTextEncoder,
            Calibrate,
            CalibrateTextEncoder,
            SaveCalibration,
            LoadCalibration,
            CompareModels,
            SaveLora,
        ]
