"""Operations on whole models: selecting, copying, freezing, swapping and looking inside."""
