! diffusion-rollout's Fortran 2018 interface, over diffusion_rollout.h, which describes each call.
! Module files belong to one compiler, so compile this file with your program.
!
!   call engine%open("dit.onnx", status)
!   call rollout%create(engine, status, dro_settings(seed=7))
!   call rollout%set_context(u(1:nx, 1:ny, :, 1:4), status)
!   call rollout%advance(u(1:nx, 1:ny, :, 5:), status)
!   if (status%code /= DRO_OK) error stop status%message  ! after each call
!
! Frames are real32 or real64 arrays or sections: u(x, y, channel, time), u(x, y, channel) or
! u(x, y). They are read and written where they lie. Two optional arguments say more about them:
!   axes           their order, such as "cxyt" or "xyt". An axis that is left out has length 1
!   device_stream  they are on the engine's GPU, and work queued on this cudaStream_t comes first
!
! Engines and rollouts are freed by `close` or when they go out of scope. A copy of one is closed,
! so share them as arguments or pointers, and move them with move_alloc.
! Threads: any number may share an engine. One at a time may use a rollout.
module diffusion_rollout
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: dro_version

  integer, parameter, public :: DRO_OK = 0, DRO_INVALID_INPUT = 1, DRO_BAD_ENGINE = 2, &
    DRO_DEVICE_ERROR = 3, DRO_OUT_OF_MEMORY = 4, DRO_DIVERGED = 5, DRO_INTERNAL_ERROR = 6
  integer, parameter, public :: DRO_CPU = -1, DRO_DEFAULT_DEVICE = -2
  integer, parameter, public :: DRO_ALL_FRAMES = 0, DRO_ONE_WINDOW = 1, DRO_WHILE_TRUSTED = 2
  integer, parameter, public :: DRO_WITHHELD_NONE = 0, DRO_WITHHELD_UNCERTAIN = 1, &
    DRO_WITHHELD_HINDCAST = 2, DRO_WITHHELD_OUT_OF_RANGE = 3, DRO_WITHHELD_UNCALIBRATED = 4, &
    DRO_WITHHELD_OLD_CALIBRATION = 5, DRO_WITHHELD_OLD_RUN = 6
  integer(c_int32_t), parameter :: DRO_FLOAT = 0, DRO_DOUBLE = 1, DRO_HOST = 0, DRO_DEVICE = 1

  type, public :: dro_status
    integer :: code = DRO_OK
    character(:), allocatable :: message  ! empty after a call that succeeds
  end type

  type, public :: dro_engine_info
    integer :: channels = 0, nx = 0, ny = 0
    integer :: context = 0, future = 0  ! C and F
    integer :: device = DRO_CPU
    character(:), allocatable :: backend
    integer :: ddim_steps = 0  ! the default S
    logical :: ddim_steps_fixed = .false.  ! whether the model was made for that S alone
    logical :: causal = .false.  ! whether windows can stop short
  end type

  integer, parameter, public :: DRO_SHORT_AS_CALIBRATED = 0, DRO_SHORT_ON = 1, DRO_SHORT_OFF = 2

  ! 0 stands for the default.
  type, bind(c), public :: dro_settings
    integer(c_size_t), private :: size = 0
    integer(c_int32_t) :: samples = 0, ddim_steps = 0, step = 0
    real(c_double) :: tau = 0
    integer(c_int64_t) :: seed = 0, id = 0
    integer(c_int32_t) :: short_windows = DRO_SHORT_AS_CALIBRATED
  end type

  type, bind(c), public :: dro_frame_info
    real(c_float) :: uncertainty = 0, gathered = 0, error_estimate = 0
    integer(c_int32_t) :: step = 0
    integer(c_int32_t) :: trusted = 0  ! 1 or 0
  end type

  ! Fortran cannot forbid copies, and allocate(source=) makes one unseen. So a handle counts only
  ! at the address where it was opened, and no copy can free it a second time.
  type, abstract :: handle
    private
    type(c_ptr) :: pointer = c_null_ptr
    integer(c_intptr_t) :: home = 0
  contains
    procedure, non_overridable :: is_open
    procedure(closer), deferred :: close
    procedure, private :: assign
    generic :: assignment(=) => assign
  end type

  type, extends(handle), public :: dro_engine
  contains
    procedure :: open => open_engine
    procedure :: close => close_engine
    procedure :: get_info, get_channel, get_calibration
    final :: finalise_engine
  end type

  type, extends(handle), public :: dro_rollout
  contains
    procedure :: create => create_rollout
    procedure :: close => close_rollout
    procedure, private :: set_context32, set_context64, push32, push64, advance32, advance64
    generic :: set_context => set_context32, set_context64
    generic :: push => push32, push64
    generic :: advance => advance32, advance64
    procedure :: get_withheld, state_size, restore
    procedure :: save => save_state
    final :: finalise_rollout
  end type

  type, bind(c) :: c_engine_info
    integer(c_size_t) :: size
    integer(c_int32_t) :: channels, nx, ny, context, future, device
    type(c_ptr) :: backend
    integer(c_int32_t) :: ddim_steps, ddim_steps_fixed, causal
  end type

  type, bind(c) :: c_array
    type(c_ptr) :: data = c_null_ptr
    integer(c_int32_t) :: type = DRO_FLOAT, memory = DRO_HOST
    integer(c_int64_t) :: shape(4) = 1, strides(4) = 0  ! time, channel, x, y
    type(c_ptr) :: stream = c_null_ptr
  end type

  ! An array in the host's own order of axes.
  type :: layout
    integer(c_int32_t) :: type
    integer :: rank
    integer(c_int64_t) :: shape(4) = 1
    type(c_ptr) :: elements(0:4) = c_null_ptr  ! the first, and its neighbour along each axis
  end type

  abstract interface
    subroutine closer(self)
      import
      class(handle), intent(inout) :: self
    end subroutine

    integer(c_int) function c_give(rollout, frames) bind(c)
      import
      type(c_ptr), value :: rollout
      type(c_array), intent(in) :: frames
    end function
  end interface

  procedure(c_give), bind(c, name="dro_rollout_set_context") :: c_set_context
  procedure(c_give), bind(c, name="dro_rollout_push") :: c_push

  interface
    integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function

    type(c_ptr) function c_last_error() bind(c, name="dro_last_error")
      import
    end function

    type(c_ptr) function c_version() bind(c, name="dro_version")
      import
    end function

    integer(c_int) function c_open(path, device, threads, engine) bind(c, name="dro_engine_open")
      import
      character(kind=c_char), intent(in) :: path(*)
      integer(c_int32_t), value :: device, threads
      type(c_ptr), intent(out) :: engine
    end function

    subroutine c_close(engine) bind(c, name="dro_engine_close")
      import
      type(c_ptr), value :: engine
    end subroutine

    integer(c_int) function c_get_info(engine, info) bind(c, name="dro_engine_get_info")
      import
      type(c_ptr), value :: engine
      type(c_engine_info), intent(inout) :: info
    end function

    integer(c_int) function c_get_channel(engine, index, name, mean, deviation) &
      bind(c, name="dro_engine_get_channel")
      import
      type(c_ptr), value :: engine
      integer(c_int32_t), value :: index
      type(c_ptr), intent(out) :: name
      real(c_double), intent(out), optional :: mean, deviation
    end function

    integer(c_int) function c_get_calibration(engine, ddim_steps, tau, tolerance) &
      bind(c, name="dro_engine_get_calibration")
      import
      type(c_ptr), value :: engine
      integer(c_int32_t), value :: ddim_steps
      real(c_double), intent(out), optional :: tau, tolerance
    end function

    integer(c_int) function c_create(engine, settings, rollout) bind(c, name="dro_rollout_create")
      import
      type(c_ptr), value :: engine
      type(dro_settings), intent(in) :: settings
      type(c_ptr), intent(out) :: rollout
    end function

    subroutine c_destroy(rollout) bind(c, name="dro_rollout_destroy")
      import
      type(c_ptr), value :: rollout
    end subroutine

    integer(c_int) function c_advance(rollout, until, frames, info, count) &
      bind(c, name="dro_rollout_advance")
      import
      type(c_ptr), value :: rollout
      integer(c_int32_t), value :: until
      type(c_array), intent(in) :: frames
      type(dro_frame_info), intent(inout), optional :: info(*)
      integer(c_int64_t), intent(out) :: count
    end function

    integer(c_int) function c_get_withheld(rollout, reason, text) &
      bind(c, name="dro_rollout_get_withheld")
      import
      type(c_ptr), value :: rollout
      integer(c_int32_t), intent(out), optional :: reason
      type(c_ptr), intent(out) :: text
    end function

    integer(c_size_t) function c_state_size(rollout) bind(c, name="dro_rollout_state_size")
      import
      type(c_ptr), value :: rollout
    end function

    integer(c_int) function c_save(rollout, state, size) bind(c, name="dro_rollout_save")
      import
      type(c_ptr), value :: rollout
      integer(c_int8_t), intent(out) :: state(*)
      integer(c_size_t), value :: size
    end function

    integer(c_int) function c_restore(rollout, state, size) bind(c, name="dro_rollout_restore")
      import
      type(c_ptr), value :: rollout
      integer(c_int8_t), intent(in) :: state(*)
      integer(c_size_t), value :: size
    end function
  end interface

contains

  function dro_version() result(version)
    character(:), allocatable :: version
    call read_string(c_version(), version)
  end function

  ! Engines

  subroutine open_engine(self, path, status, device, threads)
    class(dro_engine), intent(inout) :: self
    character(*), intent(in) :: path
    type(dro_status), intent(out) :: status
    integer, intent(in), optional :: device, threads
    call self%close()
    call report(c_open(trim(path)//c_null_char, given_or(device, DRO_DEFAULT_DEVICE), &
                       given_or(threads, 1), self%pointer), status)
    self%home = address_of(self)
  end subroutine

  ! Its rollouts keep working.
  subroutine close_engine(self)
    class(dro_engine), intent(inout) :: self
    if (self%is_open()) call c_close(self%pointer)
    self%pointer = c_null_ptr
  end subroutine

  impure elemental subroutine finalise_engine(self)
    type(dro_engine), intent(inout) :: self
    call self%close()
  end subroutine

  subroutine get_info(self, info, status)
    class(dro_engine), intent(in) :: self
    type(dro_engine_info), intent(out) :: info
    type(dro_status), intent(out) :: status
    type(c_engine_info) :: c
    if (refuse_closed(self, status)) return
    c%size = c_sizeof(c)
    call report(c_get_info(self%pointer, c), status)
    if (status%code /= DRO_OK) return
    info = dro_engine_info(c%channels, c%nx, c%ny, c%context, c%future, c%device)
    call read_string(c%backend, info%backend)
    info%ddim_steps = c%ddim_steps
    info%ddim_steps_fixed = c%ddim_steps_fixed /= 0
    info%causal = c%causal /= 0
  end subroutine

  ! Channels count from 1. The mean and the deviation are those of the training data.
  subroutine get_channel(self, index, status, name, mean, deviation)
    class(dro_engine), intent(in) :: self
    integer, intent(in) :: index
    type(dro_status), intent(out) :: status
    character(:), allocatable, intent(out), optional :: name
    real(c_double), intent(out), optional :: mean, deviation
    type(c_ptr) :: text
    if (refuse_closed(self, status)) return
    call report(c_get_channel(self%pointer, int(max(index, 0) - 1, c_int32_t), text, mean, &
                              deviation), status)
    ! C's message would count from 0.
    if (status%code == DRO_INVALID_INPUT) call refuse("channels go from 1 to info%channels", status)
    if (status%code == DRO_OK .and. present(name)) call read_string(text, name)
  end subroutine

  ! Both are NaN if the engine is not calibrated for this many DDIM steps.
  subroutine get_calibration(self, status, tau, tolerance, ddim_steps)
    class(dro_engine), intent(in) :: self
    type(dro_status), intent(out) :: status
    real(c_double), intent(out), optional :: tau, tolerance
    integer, intent(in), optional :: ddim_steps
    if (refuse_closed(self, status)) return
    call report(c_get_calibration(self%pointer, given_or(ddim_steps, 0), tau, tolerance), status)
  end subroutine

  ! Rollouts

  subroutine create_rollout(self, engine, status, settings)
    class(dro_rollout), intent(inout) :: self
    class(dro_engine), intent(in) :: engine
    type(dro_status), intent(out) :: status
    type(dro_settings), intent(in), optional :: settings
    type(dro_settings) :: chosen
    call self%close()
    if (refuse_closed(engine, status)) return
    chosen = dro_settings()
    if (present(settings)) chosen = settings
    chosen%size = c_sizeof(chosen)
    call report(c_create(engine%pointer, chosen, self%pointer), status)
    self%home = address_of(self)
  end subroutine

  subroutine close_rollout(self)
    class(dro_rollout), intent(inout) :: self
    if (self%is_open()) call c_destroy(self%pointer)
    self%pointer = c_null_ptr
  end subroutine

  impure elemental subroutine finalise_rollout(self)
    type(dro_rollout), intent(inout) :: self
    call self%close()
  end subroutine

  subroutine set_context32(self, u, status, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    real(c_float), intent(in), target :: u(..)
    type(dro_status), intent(out) :: status
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    call give(c_set_context, self, layout32(u), status, axes, device_stream)
  end subroutine

  subroutine set_context64(self, u, status, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    real(c_double), intent(in), target :: u(..)
    type(dro_status), intent(out) :: status
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    call give(c_set_context, self, layout64(u), status, axes, device_stream)
  end subroutine

  subroutine push32(self, u, status, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    real(c_float), intent(in), target :: u(..)
    type(dro_status), intent(out) :: status
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    call give(c_push, self, layout32(u), status, axes, device_stream)
  end subroutine

  subroutine push64(self, u, status, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    real(c_double), intent(in), target :: u(..)
    type(dro_status), intent(out) :: status
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    call give(c_push, self, layout64(u), status, axes, device_stream)
  end subroutine

  subroutine give(c_call, self, u, status, axes, device_stream)
    procedure(c_give) :: c_call
    class(dro_rollout), intent(inout) :: self
    type(layout), intent(in) :: u
    type(dro_status), intent(out) :: status
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    type(c_array) :: frames
    if (refuse_closed(self, status)) return
    call describe(u, frames, status, axes, device_stream)
    if (status%code == DRO_OK) call report(c_call(self%pointer, frames), status)
  end subroutine

  ! `count` is told how many frames were written, also on failure. It is needed unless `until` is
  ! DRO_ALL_FRAMES, the default.
  subroutine advance32(self, u, status, until, count, info, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    real(c_float), intent(inout), target :: u(..)
    type(dro_status), intent(out) :: status
    integer, intent(in), optional :: until
    integer, intent(out), optional :: count
    type(dro_frame_info), intent(inout), optional :: info(:)
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    call take(self, layout32(u), status, until, count, info, axes, device_stream)
  end subroutine

  subroutine advance64(self, u, status, until, count, info, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    real(c_double), intent(inout), target :: u(..)
    type(dro_status), intent(out) :: status
    integer, intent(in), optional :: until
    integer, intent(out), optional :: count
    type(dro_frame_info), intent(inout), optional :: info(:)
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    call take(self, layout64(u), status, until, count, info, axes, device_stream)
  end subroutine

  subroutine take(self, u, status, until, count, info, axes, device_stream)
    class(dro_rollout), intent(inout) :: self
    type(layout), intent(in) :: u
    type(dro_status), intent(out) :: status
    integer, intent(in), optional :: until
    integer, intent(out), optional :: count
    type(dro_frame_info), intent(inout), optional :: info(:)
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    type(c_array) :: frames
    integer(c_int32_t) :: limit
    integer(c_int64_t) :: written

    if (present(count)) count = 0
    if (refuse_closed(self, status)) return
    call describe(u, frames, status, axes, device_stream)
    limit = given_or(until, DRO_ALL_FRAMES)
    if (limit /= DRO_ALL_FRAMES .and. .not. present(count)) then
      call refuse("'count' is needed unless 'until' is DRO_ALL_FRAMES", status)
    end if
    if (present(info)) then
      if (size(info) < frames%shape(1)) call refuse("'info' needs an entry for each frame", status)
    end if
    if (status%code /= DRO_OK) return
    call report(c_advance(self%pointer, limit, frames, info, written), status)
    if (present(count)) count = int(written)
  end subroutine

  ! In bytes. 0 if the rollout is closed.
  integer(c_size_t) function state_size(self)
    class(dro_rollout), intent(in) :: self
    state_size = 0
    if (self%is_open()) state_size = c_state_size(self%pointer)
  end function

  ! Why trust has ended where the last advance stopped.
  subroutine get_withheld(self, status, reason, text)
    class(dro_rollout), intent(in) :: self
    type(dro_status), intent(out) :: status
    integer(c_int32_t), intent(out), optional :: reason
    character(:), allocatable, intent(out), optional :: text
    type(c_ptr) :: words
    if (refuse_closed(self, status)) return
    call report(c_get_withheld(self%pointer, reason, words), status)
    if (status%code == DRO_OK .and. present(text)) call read_string(words, text)
  end subroutine

  subroutine save_state(self, state, status)
    class(dro_rollout), intent(inout) :: self
    integer(c_int8_t), allocatable, intent(out) :: state(:)
    type(dro_status), intent(out) :: status
    integer :: failure
    if (refuse_closed(self, status)) return
    allocate (state(self%state_size()), stat=failure)
    if (failure == 0) then
      call report(c_save(self%pointer, state, size(state, kind=c_size_t)), status)
    else
      status = dro_status(DRO_OUT_OF_MEMORY, "out of memory")
    end if
  end subroutine

  subroutine restore(self, state, status)
    class(dro_rollout), intent(inout) :: self
    integer(c_int8_t), intent(in) :: state(:)
    type(dro_status), intent(out) :: status
    if (refuse_closed(self, status)) return
    call report(c_restore(self%pointer, state, size(state, kind=c_size_t)), status)
  end subroutine

  ! Arrays. Fortran does not tell a section's strides, so they are found from addresses.

  type(layout) function layout32(u) result(found)
    real(c_float), intent(in), target :: u(..)
    integer :: i(4), n(4)
    call start_layout(DRO_FLOAT, shape(u, c_int64_t), found)
    if (any(found%shape < 1)) return
    select rank (u)
    rank (2)
      call find_corner(lbound(u), found, i, n)
      found%elements(:2) = [c_loc(u(i(1), i(2))), c_loc(u(n(1), i(2))), c_loc(u(i(1), n(2)))]
    rank (3)
      call find_corner(lbound(u), found, i, n)
      found%elements(:3) = [c_loc(u(i(1), i(2), i(3))), c_loc(u(n(1), i(2), i(3))), &
                            c_loc(u(i(1), n(2), i(3))), c_loc(u(i(1), i(2), n(3)))]
    rank (4)
      call find_corner(lbound(u), found, i, n)
      found%elements = [c_loc(u(i(1), i(2), i(3), i(4))), c_loc(u(n(1), i(2), i(3), i(4))), &
                        c_loc(u(i(1), n(2), i(3), i(4))), c_loc(u(i(1), i(2), n(3), i(4))), &
                        c_loc(u(i(1), i(2), i(3), n(4)))]
    end select
  end function

  type(layout) function layout64(u) result(found)
    real(c_double), intent(in), target :: u(..)
    integer :: i(4), n(4)
    call start_layout(DRO_DOUBLE, shape(u, c_int64_t), found)
    if (any(found%shape < 1)) return
    select rank (u)
    rank (2)
      call find_corner(lbound(u), found, i, n)
      found%elements(:2) = [c_loc(u(i(1), i(2))), c_loc(u(n(1), i(2))), c_loc(u(i(1), n(2)))]
    rank (3)
      call find_corner(lbound(u), found, i, n)
      found%elements(:3) = [c_loc(u(i(1), i(2), i(3))), c_loc(u(n(1), i(2), i(3))), &
                            c_loc(u(i(1), n(2), i(3))), c_loc(u(i(1), i(2), n(3)))]
    rank (4)
      call find_corner(lbound(u), found, i, n)
      found%elements = [c_loc(u(i(1), i(2), i(3), i(4))), c_loc(u(n(1), i(2), i(3), i(4))), &
                        c_loc(u(i(1), n(2), i(3), i(4))), c_loc(u(i(1), i(2), n(3), i(4))), &
                        c_loc(u(i(1), i(2), i(3), n(4)))]
    end select
  end function

  subroutine start_layout(element_type, extents, found)
    integer(c_int32_t), intent(in) :: element_type
    integer(c_int64_t), intent(in) :: extents(:)
    type(layout), intent(out) :: found
    found = layout(element_type, size(extents))
    if (found%rank <= 4) found%shape(:found%rank) = extents
  end subroutine

  ! Each axis's first index, and its second if it has one. The standard makes the first 1, but
  ! gfortran keeps the caller's bounds.
  subroutine find_corner(lower_bounds, u, first, next)
    integer, intent(in) :: lower_bounds(:)
    type(layout), intent(in) :: u
    integer, intent(out) :: first(4), next(4)
    first = reshape(lower_bounds, [4], pad=[1])
    next = first + merge(1, 0, u%shape > 1)
  end subroutine

  ! Puts the axes in C's order.
  subroutine describe(u, frames, status, axes, device_stream)
    type(layout), intent(in) :: u
    type(c_array), intent(out) :: frames
    type(dro_status), intent(inout) :: status
    character(*), intent(in), optional :: axes
    type(c_ptr), intent(in), optional :: device_stream
    character(4) :: order
    integer(c_intptr_t) :: bytes, distance
    integer :: axis, place

    if (u%rank < 2 .or. u%rank > 4) then
      call refuse("an array of frames has 2, 3 or 4 axes", status)
      return
    end if
    order = "xyct"
    if (present(axes)) then
      order = ""
      if (len_trim(axes) == u%rank) order = axes
    end if
    bytes = merge(4, 8, u%type == DRO_FLOAT)
    do axis = 1, u%rank
      place = index("tcxy", order(axis:axis))
      distance = address(u%elements(axis)) - address(u%elements(0))
      if (place == 0 .or. index(order, order(axis:axis)) /= axis) then
        call refuse("'axes' needs a different one of x, y, c and t for each axis", status)
      else if (mod(distance, bytes) /= 0) then
        call refuse("the array's strides are not whole elements", status)
      else
        frames%shape(place) = u%shape(axis)
        frames%strides(place) = distance/bytes
      end if
    end do
    frames%data = u%elements(0)
    frames%type = u%type
    if (present(device_stream)) then
      frames%memory = DRO_DEVICE
      frames%stream = device_stream
    end if
  end subroutine

  ! Handles

  logical function is_open(self)
    class(handle), intent(in) :: self
    is_open = self%home == address_of(self)
    if (.not. c_associated(self%pointer)) is_open = .false.
  end function

  impure elemental subroutine assign(to, from)
    class(handle), intent(inout) :: to
    class(handle), intent(in) :: from
    if (address_of(to) /= address_of(from)) call to%close()
  end subroutine

  integer(c_intptr_t) function address_of(self)
    class(handle), intent(in), target :: self
    address_of = address(c_loc(self%home))
  end function

  integer(c_intptr_t) function address(pointer)
    type(c_ptr), intent(in) :: pointer
    address = transfer(pointer, address)
  end function

  ! Statuses and arguments

  subroutine report(code, status)
    integer(c_int), intent(in) :: code
    type(dro_status), intent(out) :: status
    status = dro_status(code, "")
    if (code /= DRO_OK) call read_string(c_last_error(), status%message)
  end subroutine

  subroutine refuse(message, status)
    character(*), intent(in) :: message
    type(dro_status), intent(out) :: status
    status = dro_status(DRO_INVALID_INPUT, message)
  end subroutine

  logical function refuse_closed(self, status) result(closed)
    class(handle), intent(in) :: self
    type(dro_status), intent(inout) :: status
    closed = .not. self%is_open()
    if (closed) call refuse("the engine or rollout is not open, or is a copy of another", status)
  end function

  ! Not a function, since gfortran keeps the length of such a result in a static variable.
  subroutine read_string(pointer, string)
    type(c_ptr), intent(in) :: pointer
    character(:), allocatable, intent(out) :: string
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(pointer, letters, [c_strlen(pointer)])
    allocate (character(size(letters)) :: string)
    string(:) = transfer(letters, string)
  end subroutine

  integer(c_int32_t) function given_or(given, default)
    integer, intent(in), optional :: given
    integer, intent(in) :: default
    given_or = int(default, c_int32_t)
    if (present(given)) given_or = int(given, c_int32_t)
  end function

end module
