"""`python -m etbackend.serialization` regenerates `graph_generated.py` from the schema."""

from pathlib import Path

from etbackend._files import write_texts
from etbackend.serialization import generate_python, schema_path

write_texts({Path(__file__).with_name("graph_generated.py"): generate_python(schema_path())})
