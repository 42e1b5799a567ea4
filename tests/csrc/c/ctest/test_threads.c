/* Rollouts on the host's threads, and the threads that the library starts. */
#include <dirent.h>
#include <pthread.h>
#include <sched.h>

#include "support.h"

enum { HOST_THREADS = 4, ROUNDS = 20 };
static Run expected[HOST_THREADS];

static dro_rollout* start_number(size_t index) {
  dro_settings settings = usual_settings();
  settings.id = index;
  settings.samples = 2 + (int32_t)index;
  return start(&settings);
}

static void* work(void* argument) {
  const size_t index = (size_t)argument;
  char own_message[32];
  snprintf(own_message, sizeof own_message, "not %zu", 100 + index);
  CHECK(*dro_last_error() == '\0');
  REFUSED(dro_engine_get_channel(engine, 100 + (int32_t)index, NULL, NULL, NULL), own_message);
  for (int round = 0; round < ROUNDS; ++round) {
    CHECK(same_run(finish(start_number(index), RUN), expected[index]));
  }
  CHECK(strstr(dro_last_error(), own_message));
  return NULL;
}

static void rollouts_run_side_by_side(void) {
  pthread_t threads[HOST_THREADS];
  for (size_t i = 0; i < HOST_THREADS; ++i)
    CHECK(!pthread_create(&threads[i], NULL, work, (void*)i));
  for (size_t i = 0; i < HOST_THREADS; ++i) CHECK(!pthread_join(threads[i], NULL));
}

/* Also checks that each may run wherever this one may. */
static int count_threads(void) {
  cpu_set_t ours, theirs;
  CHECK(!sched_getaffinity(0, sizeof ours, &ours));
  DIR* tasks = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent* task; (task = readdir(tasks));) {
    const int id = atoi(task->d_name);
    if (id == 0 || sched_getaffinity(id, sizeof theirs, &theirs)) continue;
    CHECK(CPU_EQUAL(&ours, &theirs));
    ++count;
  }
  closedir(tasks);
  return count;
}

/* Everything stays open to the end, since a thread is still listed just after it is joined. */
static void the_host_sets_the_number_of_threads(void) {
  CHECK(count_threads() == 1);
  dro_engine *usual = engine, *engines[4];
  dro_rollout* rollouts[4];
  for (int i = 0; i < 4; ++i) {
    const int threads[] = {1, 2, 4, 6}, before = count_threads();
    engine = engines[i] = open_edited("", "", threads[i]);
    rollouts[i] = start_number(0);
    CHECK(same_run(next(rollouts[i], RUN), expected[0]));
    CHECK(count_threads() - before == threads[i] - 1);
  }
  for (int i = 0; i < 4; ++i) {
    dro_rollout_destroy(rollouts[i]);
    dro_engine_close(engines[i]);
  }
  engine = usual;
}

void run_tests(void) {
  for (size_t i = 0; i < HOST_THREADS; ++i) expected[i] = finish(start_number(i), RUN);
  if (device == DRO_CPU) the_host_sets_the_number_of_threads();
  rollouts_run_side_by_side();
  dro_engine_close(engine);
  engine = open_edited("", "", 4);
  rollouts_run_side_by_side();
}
