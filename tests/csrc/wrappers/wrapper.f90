! Takes the engine and the frames that test_examples.py describes, and prints the version.
module spy
  use, intrinsic :: iso_c_binding
  implicit none
  integer(c_int), bind(c), volatile :: spy_live, spy_device, spy_threads, spy_memory
  type(c_ptr), bind(c), volatile :: spy_data, spy_stream
end module

program wrapper
  use, intrinsic :: ieee_arithmetic, only: ieee_is_nan
  use, intrinsic :: iso_fortran_env, only: int8, int64, real32, real64
  use diffusion_rollout
  use spy
  implicit none

  integer, parameter :: nx = 12, ny = 20, channels = 2, past = 2, future = 3, frames = 7
  type(dro_settings), parameter :: settings = dro_settings(samples=3, seed=5000000000_int64, id=4)
  real(real32) :: context(nx, ny, channels, past), expected(nx, ny, channels, frames)
  character(4096) :: path
  type(dro_engine) :: engine
  type(dro_status) :: status

  call read_frames()
  call get_command_argument(1, path)
  call engine%open(path, status)
  call succeeded("open")
  call queries()
  call limits()
  call ghost_cells()
  call other_orders()
  call restarts()
  call errors()
  call check(spy_live == 1, "finalisers")
  call lifetimes()
  call check(spy_live == 1, "finalisers of arrays and components")
  call engine%close()
  call engine%close()
  call check(spy_live == 0, "close")
  print "(a)", dro_version()

contains

  subroutine read_frames()
    integer :: file, x, y, c, t
    call get_command_argument(2, path)
    open (newunit=file, file=path, access="stream", status="old")
    read (file) ((((context(x, y, c, t), y=1, ny), x=1, nx), c=1, channels), t=1, past)
    read (file) ((((expected(x, y, c, t), y=1, ny), x=1, nx), c=1, channels), t=1, frames)
    close (file)
  end subroutine

  ! Up to the rounding in which builds of ONNX Runtime differ.
  elemental logical function near(a, b)
    real(real32), intent(in) :: a, b
    near = abs(a - b) < 2e-5
  end function

  subroutine check(condition, name)
    logical, intent(in) :: condition
    character(*), intent(in) :: name
    if (.not. condition) error stop name//": "//status%message
  end subroutine

  subroutine succeeded(name)
    character(*), intent(in) :: name
    call check(status%code == DRO_OK .and. len(status%message) == 0, name)
  end subroutine

  subroutine failed(code, words)
    integer, intent(in) :: code
    character(*), intent(in) :: words
    call check(status%code == code .and. index(status%message, words) > 0, "no '"//words//"'")
  end subroutine

  subroutine start(rollout)
    type(dro_rollout), intent(inout) :: rollout
    call rollout%create(engine, status, settings)
    call succeeded("create")
    call rollout%set_context(context, status)
    call succeeded("set_context")
  end subroutine

  subroutine queries()
    type(dro_engine_info) :: info
    character(:), allocatable :: name
    real(real64) :: mean, deviation, tau, tolerance
    call engine%get_info(info, status)
    call check(all([info%nx, info%ny, info%channels, info%context, info%future, info%device] == &
                   [nx, ny, channels, past, future, DRO_CPU]), "get_info")
    call check(index(info%backend, "ONNX Runtime") == 1, "backend")
    call engine%get_channel(2, status, name, mean, deviation)
    call check(name//"." == "field_1." .and. mean == -2.5 .and. deviation == 2.25, "get_channel")
    call engine%get_calibration(status, tau, tolerance)
    call check(tau == 1000 .and. tolerance == 0.5, "get_calibration")
    call engine%get_calibration(status, tau, ddim_steps=4)
    call check(ieee_is_nan(tau), "no calibration")
  end subroutine

  subroutine limits()
    type(dro_rollout) :: rollout
    type(dro_frame_info) :: info(frames)
    real(real32) :: u(nx, ny, channels, frames)
    integer :: count, reason
    character(:), allocatable :: why
    call start(rollout)
    call rollout%advance(u, status, DRO_WHILE_TRUSTED, count, info)
    call check(count == future, "while trusted")
    call rollout%advance(u(:, :, :, 4:), status, DRO_WHILE_TRUSTED, count)
    call check(count == 0, "no longer trusted")
    call rollout%get_withheld(status, reason, why)
    call check(reason == DRO_WITHHELD_UNCERTAIN .and. index(why, "tolerance") > 0, "withheld")
    call rollout%advance(u(:, :, :, 4:), status, DRO_ONE_WINDOW, count, info(4:))
    call check(count == future, "one window")
    call rollout%advance(u(:, :, :, 7), status)
    call check(all(near(u, expected)), "frames")
    call check(all(info(:6)%trusted == [1, 1, 1, 0, 0, 0] .and. info(:6)%step == future), "info")
    call check(info(4)%gathered == info(3)%gathered + info(4)%uncertainty, "gathered")
    call check(info(3)%error_estimate < 0.5 .and. info(4)%error_estimate > 0.5, "error estimate")

    call rollout%create(engine, status, dro_settings(ddim_steps=2, tau=1e-6))
    call rollout%push(context, status)
    call rollout%advance(u, status, DRO_ONE_WINDOW, count, info)
    call check(count == 1 .and. ieee_is_nan(info(1)%error_estimate), "tau and ddim_steps")

    call rollout%create(engine, status, dro_settings(short_windows=DRO_SHORT_ON))
    call check(index(status%message, "causal") > 0, "short_windows")
  end subroutine

  subroutine ghost_cells()
    type(dro_rollout) :: rollout
    real(real64), allocatable, target :: u(:, :, :, :), wanted(:, :, :, :)
    real(real64), pointer :: shifted(:, :, :, :)
    integer :: t
    allocate (u(-1:nx + 2, 0:ny + 1, 0:channels, 1 - past:frames), source=99.0_real64)
    u(1:nx, 1:ny, 1:, :0) = context
    allocate (wanted, source=u)
    wanted(1:nx, 1:ny, 1:, 1:) = expected

    call rollout%create(engine, status, settings)
    do t = 1 - past, 0
      call rollout%push(u(1:nx, 1:ny, 1:, t), status)
      call succeeded("push")
    end do
    call check(c_associated(spy_data, c_loc(u(1, 1, 1, 0))) .and. spy_memory == 0, "no copy")
    call rollout%advance(u(1:nx, 1:ny, 1:, 1:), status)
    call check(all(near(real(u), real(wanted))), "ghost cells")

    u(1:nx, 1:ny, 1:, 1:) = 0
    shifted(0:, -5:, 3:, 7:) => u(1:nx, 1:ny, 1:, :0)
    call rollout%set_context(shifted, status)
    call rollout%advance(u(1:nx, 1:ny, 1:, 1:), status)
    call check(all(near(real(u), real(wanted))), "lower bounds")

    call rollout%push(u(1:nx, 1:ny, 1:, 0), status, device_stream=c_loc(wanted))
    call failed(DRO_INVALID_INPUT, "GPU")
    call check(c_associated(spy_stream, c_loc(wanted)) .and. spy_memory == 1, "device_stream")
  end subroutine

  subroutine other_orders()
    type :: cell
      real(real32) :: value
      real(real64) :: other
    end type
    type(dro_rollout) :: rollout
    real(real32) :: u(channels, ny, frames, nx), spaced(2*nx, ny, channels, frames)
    type(cell), allocatable :: cells(:, :, :, :)
    call start(rollout)
    call rollout%advance(u, status, axes="cytx")
    call check(all(near(reshape(u, shape(expected), order=[3, 2, 4, 1]), expected)), "axes")

    call start(rollout)
    call rollout%advance(spaced(::2, :, :, frames:1:-1), status)
    call check(all(near(spaced(::2, :, :, frames:1:-1), expected)), "strides")

    allocate (cells(nx, ny, channels, frames), source=cell(0, 99))
    call start(rollout)
    call rollout%advance(cells%value, status)
    call check(all(near(cells%value, expected) .and. cells%other == 99), "components")
  end subroutine

  subroutine restarts()
    type(dro_rollout) :: first, second
    real(real32) :: u(nx, ny, channels, frames)
    integer(int8), allocatable :: state(:)
    call start(first)
    call first%advance(u(:, :, :, :2), status)
    call first%save(state, status)
    call second%create(engine, status, settings)
    call check(size(state) == second%state_size(), "state_size")
    call second%restore(state(:200), status)
    call failed(DRO_INVALID_INPUT, "truncated")
    call second%restore(state, status)
    call second%advance(u(:, :, :, 3:), status)
    call check(all(near(u, expected)), "restore")
  end subroutine

  subroutine errors()
    type(dro_engine) :: missing
    type(dro_rollout) :: rollout
    type(dro_frame_info) :: info(frames - 1)
    real(real32) :: u(nx, ny, channels, frames)
    character(4), parameter :: bad_axes(*) = ["xyc ", "xyzt", "xxct", "x ct"]
    integer :: i, count

    call missing%open("missing.onnx", status)
    call failed(DRO_BAD_ENGINE, "missing.onnx")
    call rollout%create(missing, status)
    call failed(DRO_INVALID_INPUT, "not open")
    call rollout%create(engine, status, dro_settings(step=future + 1))
    call failed(DRO_INVALID_INPUT, "step")
    call rollout%advance(u, status)
    call failed(DRO_INVALID_INPUT, "not open")
    call engine%get_channel(0, status)
    call failed(DRO_INVALID_INPUT, "from 1")

    call start(rollout)
    do i = 1, size(bad_axes)
      call rollout%advance(u, status, axes=bad_axes(i))
      call failed(DRO_INVALID_INPUT, "'axes'")
    end do
    call rollout%advance(u, status, axes="yxct")
    call failed(DRO_INVALID_INPUT, "(2, 20, 12)")
    call rollout%advance(u(:, :, 1, 1), status)
    call failed(DRO_INVALID_INPUT, "(1, 12, 20)")
    call rollout%advance(u(:, 1, 1, 1), status)
    call failed(DRO_INVALID_INPUT, "2, 3 or 4")
    call rollout%advance(u(:, :, :, :0), status)
    call failed(DRO_INVALID_INPUT, "number of frames")
    call rollout%advance(u, status, info=info)
    call failed(DRO_INVALID_INPUT, "'info'")
    call rollout%advance(u, status, DRO_ONE_WINDOW)
    call failed(DRO_INVALID_INPUT, "'count'")
    call rollout%advance(u, status)
    call check(all(near(u, expected)), "refusals change nothing")

    u = 1e37
    call rollout%set_context(u, status)
    call rollout%advance(u, status, count=count)
    call failed(DRO_DIVERGED, "not finite")
    call check(count == 0, "count after a failure")
  end subroutine

  subroutine lifetimes()
    type :: simulation
      type(dro_rollout) :: rollout
    end type
    type(dro_engine), allocatable :: other
    type(dro_rollout), allocatable :: original, copy, moved
    type(dro_rollout) :: assigned, several(2)
    type(simulation) :: host, twin
    real(real32) :: u(nx, ny, channels, frames)

    allocate (other, original)
    call other%open(path, status)
    call other%open(path, status, DRO_CPU, threads=2)
    call check(spy_live == 2 .and. spy_device == DRO_CPU .and. spy_threads == 2, "opening again")
    call original%create(other, status, settings)
    deallocate (other)

    call start(assigned)
    assigned = original
    allocate (copy, source=original)
    call check(.not. (assigned%is_open() .or. copy%is_open()), "copies are closed")
    call copy%push(context, status)
    call failed(DRO_INVALID_INPUT, "copy")
    deallocate (copy)
    call check(spy_live == 2, "copies free nothing")

    call move_alloc(original, moved)
    call moved%push(context, status)
    call moved%advance(u, status)
    call check(all(near(u, expected)), "a moved rollout outlives its engine")

    call start(several(1))
    call start(several(2))
    call start(host%rollout)
    twin = host
    call check(spy_live == 5 .and. host%rollout%is_open(), "a copy of the host's own type")
  end subroutine

end program
