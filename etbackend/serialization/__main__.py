"""`python -m etbackend.serialization` regenerates `graph_generated.py` from the schema."""

from pathlib import Path

from etbackend._files import write_text
from etbackend.serialization import generate_python, schema_path

write_text(Path(__file__).with_name("graph_generated.py"), generate_python(schema_path()))
