"""The tables of each suite, in the order in which `make bench` runs them."""

from benchmarks import (
    anomalies,
    autoencoder_quality,
    data_scaling,
    default_recipe,
    energy_quality,
    fault_injection,
    gpu,
    inference_speed,
    interfaces,
    kernel_speed,
    likelihood,
    linear_probes,
    manual_figures,
    pipeline_overhead,
    published_results,
    retraining_gate,
    shape_completion,
    training_methods,
    training_speed,
)
from benchmarks.comparison import create_comparison_table
from benchmarks.datasets import SEEDS
from benchmarks.generative import genomes, imputation, proteins, ratings, synthesis
from benchmarks.gpu.workloads import GPU_WORKLOADS
from benchmarks.models import contrastive, dbm_convolutional, energy, spiking, tutorial, unit_types
from benchmarks.results import ResultTable
from benchmarks.segmentation import quality as segmentation_quality
from benchmarks.segmentation import speed as segmentation_speed
from benchmarks.sequences import quality as sequence_quality
from benchmarks.sequences import speed as sequence_speed
from benchmarks.tables import comparison as table_comparison
from benchmarks.tables import few_labels

OTHER_MODELS = (
    tutorial.TRAINING_COMPARISONS
    | dbm_convolutional.TRAINING_COMPARISONS
    | energy.TRAINING_COMPARISONS
    | contrastive.TRAINING_COMPARISONS
    | spiking.TRAINING_COMPARISONS
)
SAMPLERS = unit_types.SAMPLING_COMPARISONS | energy.SAMPLING_COMPARISONS

SUITES = {
    "pipeline": pipeline_overhead.RESULT_TABLES,  # first: its peak memory covers all subprocesses
    "training": training_speed.TRAINING_TABLES,
    "threads": training_speed.THREAD_TABLES,
    "default-recipe": default_recipe.RESULT_TABLES,
    "models": [
        create_comparison_table("unit-types", unit_types.TRAINING_COMPARISONS),
        create_comparison_table("other-models", OTHER_MODELS, shows_quality=True),
    ],
    "sampling": [create_comparison_table("sampling", SAMPLERS)],
    "inference": [create_comparison_table("inference", inference_speed.COMPARISONS)],
    "kernels": [create_comparison_table("kernels", kernel_speed.COMPARISONS)],
    "methods": training_methods.RESULT_TABLES,
    "likelihood": likelihood.RESULT_TABLES,
    "imputation": imputation.RESULT_TABLES,
    "silhouettes": shape_completion.RESULT_TABLES,
    "energy": energy_quality.RESULT_TABLES,
    "probes": linear_probes.RESULT_TABLES,
    "tables": table_comparison.RESULT_TABLES + few_labels.RESULT_TABLES,
    "autoencoder": autoencoder_quality.RESULT_TABLES,
    "figures": manual_figures.RESULT_TABLES,
    "synthesis": synthesis.RESULT_TABLES,
    "genomes": genomes.RESULT_TABLES,
    "proteins": proteins.RESULT_TABLES,
    "ratings": ratings.RESULT_TABLES,
    "anomalies": anomalies.RESULT_TABLES,
    "sequences": sequence_quality.RESULT_TABLES,
    "sequence-speed": sequence_speed.RESULT_TABLES,
    "segmentation": segmentation_quality.RESULT_TABLES,
    "segmentation-speed": segmentation_speed.RESULT_TABLES,
    "interfaces": interfaces.RESULT_TABLES,
    "data-scaling": data_scaling.RESULT_TABLES,
    "retraining-gate": retraining_gate.RESULT_TABLES,
    "fault-injection": fault_injection.RESULT_TABLES,
    "published": [
        ResultTable(
            "published", published_results.EXPERIMENTS, published_results.run_published_suite
        )
    ],
}
# These need a GPU, so they run only by name.
GPU_SUITES = {
    "gpu": [ResultTable("gpu", GPU_WORKLOADS, gpu.run_gpu_suite)],
    "gpu-recipe": [
        ResultTable(
            "gpu-recipe", ["MNIST"], lambda _names, seeds: gpu.run_gpu_recipe_suite(seeds), SEEDS
        )
    ],
}
