! With an engine of one channel, u(x, y) and u(x, y, time) give what u(x, y, channel, time) gives.
program field
  use, intrinsic :: iso_fortran_env, only: real32, real64
  use diffusion_rollout
  implicit none

  integer, parameter :: nx = 16, ny = 32
  real(real32) :: u(nx, ny, 1, 7), single(0:nx - 1, -4:ny - 5), singles(0:nx - 1, ny, 4:5)
  real(real64) :: double(0:nx - 1, 3:ny + 2), doubles(-1:nx - 2, ny, 6:7)
  character(4096) :: path
  type(dro_engine) :: engine
  type(dro_rollout) :: rollout
  type(dro_status) :: status

  call get_command_argument(1, path)
  call engine%open(path, status)
  call rollout%create(engine, status)
  call random_number(u)
  call rollout%set_context(u(:, :, :, :2), status)
  call rollout%advance(u(:, :, :, 3:), status)
  if (status%code /= DRO_OK) error stop status%message

  call rollout%create(engine, status)
  single = u(:, :, 1, 1)
  double = u(:, :, 1, 2)
  call rollout%push(single, status)
  call rollout%push(double, status)
  call rollout%advance(single, status)
  call rollout%advance(singles, status, axes="xyt")
  call rollout%advance(doubles, status, axes="xyt")
  if (any(single /= u(:, :, 1, 3))) error stop "u(x, y)"
  if (any(singles /= u(:, :, 1, 4:5))) error stop "u(x, y, time) in real32"
  if (any(real(doubles) /= u(:, :, 1, 6:))) error stop "u(x, y, time) in real64"
end program
