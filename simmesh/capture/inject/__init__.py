"""The folder that is put on a job's PYTHONPATH. It must hold nothing but `sitecustomize`."""
