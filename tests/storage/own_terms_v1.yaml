format: statevar-model
version: 1
weights: true
model:
  $tuple:
  - $constrained:
      $module: tests.storage.pickle_examples.Slotted
      training: false
      scale: {$ref: "1.scale"}
      $order: [training, scale]
  - $stack:
    - - scale
      - $id: "1.scale"
        $composite: statevar.TrainVar
        $parts:
        - $variable: statevar.Variable
          $shape: []
          $dtype: float32
          $value: -0.43275213
        $constraint:
          $object: statevar.positive
          lower: 0.0
          $floats: [lower]
    $constrained_keys: [scale]
# Text needs quotes in: training
