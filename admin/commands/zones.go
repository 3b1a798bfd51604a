package commands

import (
	"fmt"
	"maps"
	"slices"

	"github.com/rafthost/raft-host/internal/client/cmdline"
)

// zoneWarnings names each zone that has several voters of a shard, and whose loss would
// leave that shard without a quorum. A host without a zone is one of its own.
func zoneWarnings(hosts []hostReport, shards []shardReport) []string {
	zoneOf, usable, unlabelled := map[string]string{}, map[string]bool{}, 0
	for _, h := range hosts {
		switch zoneOf[h.Name] = h.Zone; {
		case h.Draining || !h.Live:
		case h.Zone == "":
			unlabelled++
		default:
			usable[h.Zone] = true
		}
	}
	dependent := map[string]int{}
	for _, s := range shards {
		inZone := map[string]int{}
		for _, voter := range s.Voters {
			inZone[zoneOf[voter]]++
		}
		for zone, n := range inZone {
			if zone != "" && n > 1 && len(s.Voters)-n <= len(s.Voters)/2 {
				dependent[zone]++
			}
		}
	}
	const zonesNeeded = 3 // with fewer, one has at least half of any shard's voters
	cause := "They are pinned, or balancing has not spread them."
	if zones := len(usable) + unlabelled; zones < zonesNeeded {
		cause = fmt.Sprintf("Placement needs hosts in %d zones to prevent that, and has %d.", zonesNeeded, zones)
	}
	warnings := []string{}
	for _, zone := range slices.Sorted(maps.Keys(dependent)) {
		warnings = append(warnings, fmt.Sprintf("The loss of zone %s would leave %s without a quorum. %s",
			cmdline.Printable(zone), cmdline.Count(dependent[zone], "shard"), cause))
	}
	return warnings
}
