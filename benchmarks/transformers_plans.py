"""`simmesh run` on the parallel plans that transformers ships, with tiny configs on 2 ranks.

python -m benchmarks.transformers_plans [MODEL_TYPE[:experts] ...]
"""

import os
import sys

import simmesh as sm
from tests.stacks.launch import OFFLINE, QUIET, ROOT, fork_server

DENSE = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo olmo2 granite cohere
    starcoder2 gpt_neox glm4 smollm3 helium exaone4 apertus
"""
SPARSE = "mixtral qwen2_moe qwen3_moe olmoe gpt_oss glm4_moe"
MODELS = [*DENSE.split(), *SPARSE.split(), *(f"{name}:experts" for name in SPARSE.split())]


def main(models):
    os.environ.update(QUIET | OFFLINE)
    with fork_server(
        "transformers.modeling_utils", "transformers.models.auto.modeling_auto"
    ) as fork:
        for model in models:
            script = [
                ROOT / "tests/stacks/scripts/pretrained.py",
                *model.replace(":", " --").split(),
            ]
            try:
                report = sm.run([*fork, 1, *script], [*fork, 2, *script], timeout=300)
                outcome = f"{report.precision}: {report}"
            except ValueError as error:
                outcome = f"no verdict: {str(error).splitlines()[-1]}"
            print(f"{model:18} {outcome}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
