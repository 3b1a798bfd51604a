package upgrade

import "strings"

// useGates asks an old and a new host, while the load runs.
func useGates(w *world, _ int) {
	for _, name := range []string{"a", "b"} {
		for command, want := range map[string]string{
			"wait --timeout 60s":                 "whole and caught up",
			"host can-stop --wait --timeout 60s": "host " + name + " can stop",
			"host credentials --json":            `"known": true`,
			"shard list --json":                  `"bytes":`,
		} {
			if r := w.through(w.Host(name), strings.Fields(command)...); r.Status != 0 || !strings.Contains(r.Stdout, want) {
				w.Fatalf("%s, through %s: %v", command, name, r)
			}
		}
	}
}
