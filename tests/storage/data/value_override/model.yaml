format: statevar-model
version: 1
weights: true
model:
  $module: tests.core.test_value_override.Kernel
  scale:
    $variable: tests.core.test_value_override.Positive
    $shape: []
    $dtype: float32
    $value: 2.0
