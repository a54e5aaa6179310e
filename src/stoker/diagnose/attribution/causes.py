"""Known causes, recognised by the calls beneath a user's line. They add a name and a fix to time already found."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Literal


@dataclass(frozen=True)
class Cause:
    """A known reason for lost time: the calls that reveal it, and what to tell the user."""

    name: str
    pattern: str  # matched against a call site's trail
    cause: str
    fix: str
    removable: float = 0.9  # the share of its time that the fix is expected to save
    least_share: float = 0.05  # of the run, below which it is ordinary
    changes_results: bool = False
    setting: str = ""  # a pattern for the line that turns it on, where a framework makes the call
    in_frameworks: bool = False  # it is the user's doing even inside a framework's call
    waits: bool = False  # it uses no CPU, so more workers can hide it


_LOGGERS = r"tensorboard|wandb|mlflow|comet_ml|neptune|clearml|csv_logs|CSVLogger"
_FILES = (
    r"(^| |\.)(open|write|writelines|flush|read|readlines|close|fsync|write_text|write_bytes|read_text|read_bytes)$"
)

EVERYWHERE = [
    Cause(
        "garbage-collection-call",
        r"(^| )gc\.collect$",
        "The script calls gc.collect(), which walks every object each time.",
        "Remove the call, or make it once an epoch.",
        removable=1.0,
        least_share=0.03,
    ),
    Cause(
        "tensor-from-list",
        r"(^| )torch\.(tensor|as_tensor|Tensor|FloatTensor|LongTensor)$",
        "A tensor is built from Python lists, or from a list of arrays, one element at a time.",
        "Keep the data in arrays: torch.from_numpy(np.stack(arrays)), or convert once before training.",
        removable=0.95,
    ),
    Cause(
        "array-from-list",
        r"^jax\._src\.numpy\.\w+\.(as)?array( |$)",
        "Making JAX arrays takes long, as it does from Python lists.",
        "Build the array with NumPy, and pass that.",
        in_frameworks=True,
    ),
    Cause(
        "deep-copy",
        r"(^| )copy\.deepcopy",
        "copy.deepcopy runs again and again.",
        "Copy only when the copy is needed, or update one copy in place.",
        removable=0.95,
    ),
    Cause(
        "subprocess",
        r"(^| )(subprocess\.|os\.(system|popen))",
        "The script starts another program and waits for it.",
        "Run it less often, or in the background.",
        removable=0.95,
    ),
]

IN_LOOP = [
    Cause(
        "sleep",
        r"(^| )time\.sleep$",
        "The training process sleeps.",
        "Remove the sleep, or move what it waits for to another thread.",
        removable=1.0,
        least_share=0.03,
    ),
    *EVERYWHERE,
    Cause(
        "empty-cache",
        r"cuda\.(memory\.)?empty_cache",
        "torch.cuda.empty_cache() hands memory back that the next step must allocate again.",
        "Remove the call.",
        removable=1.0,
        least_share=0.03,
    ),
    Cause(
        "histograms",
        r"add_histogram|wandb.*(Histogram|log_tensor_stats)|_log_weights|summary.*histogram",
        "Histograms of weights or gradients are logged too often.",
        "Log them once an epoch, or every few hundred steps.",
        removable=0.95,
        setting=r"histogram_freq|\.watch\(",
    ),
    Cause(
        "progress-bar",
        r"tqdm|[pP]rogbar|rich\.(progress|live)|callbacks\.progress",
        "The progress bar is redrawn too often.",
        "Redraw a few times a second: for tqdm, leave mininterval alone and pass refresh=False to set_postfix.",
        setting=r"refresh_rate|mininterval|miniters|verbose\s*=",
    ),
    Cause(
        "plotting",
        r"matplotlib|seaborn|plotly|torchvision\.utils\.save_image",
        "Figures or images are drawn during training.",
        "Save the numbers and draw afterwards, or draw less often.",
        removable=0.95,
    ),
    Cause(
        "metric",
        r"sklearn\.metrics|torchmetrics|scipy\.stats|(^| )evaluate\.",
        "A costly metric is computed during training.",
        "Compute it once an epoch from stored predictions, or on a subset.",
        least_share=0.08,
    ),
    Cause(
        "tensor-formatting",
        r"torch\._tensor_str\.|numpy\S*\.arrayprint\.",
        "Tensors or arrays are formatted as text.",
        "Print single numbers, and less often. logger.debug('%s', x) formats only what it shows.",
        removable=0.95,
    ),
    Cause(
        "logging",
        _LOGGERS + r"|(^| )logging\.|(^| )print$",
        "Logging takes a large part of each step.",
        "Log every 50 or 100 steps, and do not flush each time.",
        setting=r"log_every_n_steps|logging_steps|flush_logs_every|update_freq",
    ),
    Cause(
        "file-writing",
        r"json\.(dump|encoder)|to_csv|to_json|(pickle|yaml|joblib)\.\S*dump|numpy\S*\.save|\.writerows?$|fsync$|\.write(lines|_text|_bytes)?$",
        "The loop writes files.",
        "Append only what is new, and write every few hundred steps.",
        removable=0.95,
    ),
    Cause(
        "file-reading",
        r"json\.(load|decoder)|read_csv|(pickle|yaml|joblib)\.\S*load|numpy\S*\.load|serialization\.load|" + _FILES,
        "The loop opens or reads files.",
        "Read them once before training, or {in_background}.",
        removable=0.95,
    ),
    Cause(
        "pandas",
        r"(^| )pandas\.",
        "pandas runs inside the training loop.",
        "Use arrays or lists in the loop, and build the DataFrame once afterwards.",
        removable=0.95,
    ),
    Cause(
        "retracing",
        r"func_graph_from_py_func",
        "tf.function traces its graph again and again.",
        "Pass tensors of one shape instead of Python values, or give it an input_signature.",
        least_share=0.2,
        setting=r"tf\.function",
    ),
    Cause(
        "network",
        r"(^| )(requests|urllib3?|httpx|http\.client|botocore|socket)\.",
        "The loop waits for the network.",
        "Make the request on another thread, or less often.",
        removable=0.95,
    ),
]

AT_START = [
    Cause(
        "whitening-fit",
        r"ImageDataGenerator\.fit",
        "Fitting ZCA whitening delays the first step.",
        "Fit once and store the result, fit to fewer images, or normalise each channel instead.",
        least_share=0.1,
        in_frameworks=True,
    ),
    Cause(
        "sleep",
        r"(^| )time\.sleep$",
        "The script sleeps before its first step.",
        "Remove the sleep.",
        removable=1.0,
        least_share=0.05,
    ),
]

IN_INPUT = [
    Cause(
        "input-latency",
        r"(^| )time\.sleep$|(^| )(requests|urllib3?|httpx|http\.client|botocore|socket|fsspec|s3fs)\.",
        "Training waits for input: loading each sample sleeps or waits for storage or the network.",
        "Copy the data to a local disk, or remove the wait.",
        removable=1.0,
        waits=True,
    ),
    Cause(
        "keras-augmentation",
        r"preprocessing\.image\.",
        "Training waits for input: Keras's ImageDataGenerator augments one image at a time on one core.",
        "Use preprocessing layers in a tf.data pipeline, or stoker.vision, which has the same shifts, flips and ZCA.",
        changes_results=True,
        setting=r"ImageDataGenerator\(|\.flow\w*\(",
    ),
    Cause(
        "file-per-sample",
        r"h5py\S*File\.(__init__|close|__exit__)|numpy\S*\.load|NpzFile|zipfile\.|tarfile\.|read_csv|read_parquet|"
        r"json\.(load|decoder)|pickle\.load|serialization\.load|sqlite3\.connect|lmdb\.open",
        "Training waits for input: a file is opened, parsed or decompressed again for every sample.",
        "Load it into memory once, or open it once in each worker and keep the handle; for .npy, use mmap_mode='r'.",
        removable=0.95,
    ),
    Cause(
        "hdf5-chunks",
        r"h5py\S*Dataset\.__getitem__",
        "Training waits for input: HDF5 reads and decompresses a whole chunk for every sample.",
        "Store it with one sample in each chunk, or read it into memory once.",
    ),
    Cause(
        "datasets-formatting",
        r"(^| )datasets\.(arrow_dataset|formatting)",
        "Training waits for input: Hugging Face datasets converts Arrow data for every sample.",
        "Index the row before the column (data[i]['x']), and use with_format('numpy').",
        removable=0.8,
    ),
    Cause(
        "pandas-per-sample",
        r"(^| )pandas\.",
        "Training waits for input: pandas is indexed for every sample.",
        "Convert the columns to arrays once, in __init__: self.x = frame[columns].to_numpy().",
        removable=0.98,
    ),
    Cause(
        "audio-resampling",
        r"(torchaudio|librosa|resampy|scipy\.signal)\S*resample",
        "Training waits for input: audio is resampled each time it is loaded.",
        "Resample the files once, ahead of training.",
    ),
    Cause(
        "tokenising",
        r"tokenization_\S*\.(__call__|_?(batch_)?encode\w*|tokenize)( |$)|(^| )(tokenizers|nltk|spacy|sentencepiece)\.",
        "Training waits for input: the same text is tokenised in every epoch.",
        "Tokenise once before training, in batches, and keep the ids: stoker.text.Tokenize does that.",
    ),
    *EVERYWHERE,
    Cause(
        "image-preprocessing",
        r"(^| )(PIL|cv2|albumentations|skimage|imageio|torchvision\.(transforms|io|datasets))\.",
        "Training waits for input: decoding and transforming images holds it up.",
        "Store the images at the size that is used, and do fixed transforms once.",
        removable=0.65,
        least_share=0.1,
        changes_results=True,
    ),
]


_TABLES = {"loop": IN_LOOP, "start": AT_START, "input": IN_INPUT}


@cache
def known_cause(call_path: str, table: Literal["loop", "start", "input"]) -> Cause | None:
    """Return the first cause in a table that matches a call path, or None."""
    return next((cause for cause in _TABLES[table] if re.search(cause.pattern, call_path)), None)
