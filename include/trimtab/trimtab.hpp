#pragma once

// IWYU pragma: begin_exports
#include "trimtab/activation.hpp"
#include "trimtab/cost_model.hpp"
#include "trimtab/dispatch.hpp"
#include "trimtab/fault.hpp"
#include "trimtab/foresight.hpp"
#include "trimtab/host_mover.hpp"
#include "trimtab/load.hpp"
#include "trimtab/place.hpp"
#include "trimtab/plan.hpp"
#include "trimtab/planner.hpp"
#include "trimtab/report.hpp"
#include "trimtab/route.hpp"
#include "trimtab/rows.hpp"
#include "trimtab/schedule.hpp"
#include "trimtab/simd.hpp"
#include "trimtab/simulate.hpp"
#include "trimtab/topology.hpp"
#include "trimtab/window.hpp"
// IWYU pragma: end_exports
