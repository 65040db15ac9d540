format: statevar-model
version: 1
weights: true
model:
  $id: model
  $module: statevar.Module
  rate:
    $id: rate
    $composite: statevar.TrainVar
    $parts:
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $value: [-2.0162907, -0.78747666]
    $constraint:
      $object: statevar.positive
      lower: 0.125
      $floats: [lower]
    prior:
      $object: numpyro.distributions.continuous.LogNormal
      loc: 0.0
      scale: 2.0
      transforms:
      - $object: numpyro.distributions.transforms.ExpTransform
        _domain: {$function: numpyro.distributions.constraints.real}
      base_dist:
        $object: numpyro.distributions.continuous.Normal
        loc: 0.0
        scale: 2.0
        _batch_shape:
          $tuple: []
        _event_shape:
          $tuple: []
        $order: [loc, scale, _batch_shape, _event_shape]
        $floats: [loc, scale]
      _batch_shape:
        $tuple: []
      _event_shape:
        $tuple: []
      $order: [loc, scale, transforms, base_dist, _batch_shape, _event_shape]
      $floats: [loc, scale]
  tied: {$ref: rate}
  share:
    $composite: statevar.TrainVar
    $parts:
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $value: [-1.0986123, 0.0]
    $constraint:
      $object: distrax.Sigmoid
      _event_ndims_in: 0
      _event_ndims_out: 0
      _is_constant_jacobian: false
      _is_constant_log_det: false
      $order: [_event_ndims_in, _event_ndims_out, _is_constant_jacobian, _is_constant_log_det]
    prior:
      $object: distrax.Beta
      _alpha:
        $array: jax-weak
        $shape: []
        $dtype: float32
        $value: 2.0
      _beta:
        $array: jax-weak
        $shape: []
        $dtype: float32
        $value: 3.0
      _batch_shape:
        $tuple: []
      _log_normalization_constant:
        $array: jax-weak
        $shape: []
        $dtype: float32
        $value: -2.4849067
      $order: [_alpha, _beta, _batch_shape, _log_normalization_constant]
  above:
    $composite: statevar.TrainVar
    $parts:
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $value: [0.22314355, 0.4054651]
    $constraint:
      $object: numpyro.distributions.transforms.ComposeTransform
      parts:
      - $object: numpyro.distributions.transforms.ExpTransform
        _domain: {$function: numpyro.distributions.constraints.real}
        _inv: null
        $order: [_domain, _inv]
      - $object: numpyro.distributions.transforms.AffineTransform
        loc: -1.0
        scale: 1
        _domain: {$function: numpyro.distributions.constraints.positive}
        _inv: null
        $order: [loc, scale, _domain, _inv]
        $floats: [loc]
      _inv: null
      $order: [parts, _inv]
  voltage:
    $composite: statevar.Variable
    $parts:
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $batch_axis: 0
      $value: [0.25, 0.5]
    $structure:
      $quantity: brainunit.Quantity
      $unit: mV
      $magnitude: 0.0
      $floats: [$magnitude]
  length:
    $composite: statevar.TrainVar
    $parts:
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $value: [-3.5553482, -2.8332133]
    $structure:
      $quantity: unxt.Quantity
      $unit: km
      $magnitude: 0.0
      $floats: [$magnitude]
    $constraint:
      $object: statevar.interval
      low: 0.0
      high: 9.0
      $order: [low, high]
      $floats: [low, high]
  weights:
    $composite: statevar.TrainVar
    $parts:
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $value: [0.25, 0.5]
    - $variable: statevar.Variable
      $shape: [2, 2]
      $dtype: int32
      $value:
      - [0, 0]
      - [1, 1]
    $structure:
      $pytree: jax.experimental.sparse.BCOO
      $fixed:
        shape:
          $tuple: [2, 2]
        indices_sorted: true
        unique_indices: true
        $order: [shape, indices_sorted, unique_indices]
      $children: [0.0, 1.0]
      $floats: [$children]
  sums:
    $composite: statevar.Variable
    $parts:
    - $variable: statevar.Variable
      $shape: []
      $dtype: int32
      $value: 1
    - $variable: statevar.Variable
      $shape: [2]
      $dtype: float32
      $value: [0.25, 0.5]
    $structure:
      total: 1.0
      count: 0.0
      $order: [total, count]
      $floats: [total, count]
  fixed:
    $variable: statevar.TrainVar
    $shape: [2]
    $dtype: float32
    trainable: false
    $value: [0.25, 0.5]
  tau:
    $quantity: brainunit.Quantity
    $unit: ms
    $magnitude: 20.0
    $floats: [$magnitude]
  optimizer:
    $module: statevar.Optimizer
    target: {$ref: model}
    factory: {$function: optax.adam}
    settings:
      $dict:
      - [learning_rate, 0.1]
      $floats: [$dict]
    state:
      $dict:
      - - 0
        - count:
            $variable: statevar.Variable
            $shape: []
            $dtype: int32
            $ready_to_trace: true
            $value: 0
          mu:
            $type: statevar.VarDict
            $dict:
            - - above
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - fixed
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - length
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - rate
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - share
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - weights.data
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
          nu:
            $type: statevar.VarDict
            $dict:
            - - above
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - fixed
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - length
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - rate
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - share
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
            - - weights.data
              - $variable: statevar.Variable
                $shape: [2]
                $dtype: float32
                $ready_to_trace: true
                $value: [0.0, 0.0]
          $order: [count, mu, nu]
    step:
      $variable: statevar.Variable
      $shape: []
      $dtype: int32
      $ready_to_trace: true
      $value: 0
    $order: [target, factory, settings, state, step]
  $order: [rate, tied, share, above, voltage, length, weights, sums, fixed, tau, optimizer]
# Text needs quotes in: _domain, _event_ndims_in, _event_ndims_out, _is_constant_jacobian, _is_constant_log_det, factory, indices_sorted, scale, trainable, unique_indices
