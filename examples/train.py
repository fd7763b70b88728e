"""Fine-tune a pretrained model, or train on several processes: the YAML decides.

python examples/train.py --config configs/finetune.yaml
python examples/train.py --config configs/two_processes.yaml
"""

from lm import fit

if __name__ == "__main__":
    fit()
