package txncheck

import (
	"strings"
	"testing"
)

func TestCheck(t *testing.T) {
	type reads = map[string]string
	both, x := []string{"x", "y"}, []string{"x"}
	for want, txns := range map[string][]*txn{
		"": {
			{began: 1, ended: 4, appends: both, reads: reads{"x": "", "y": ""}}, {began: 2, ended: 3, reads: reads{"x": "", "y": ""}},
			{began: 5, ended: 6, appends: x, unknown: true}, {began: 7, ended: 8, reads: reads{"x": "0 ", "y": "0 "}}, {began: 9, ended: 10, reads: reads{"x": "0 2 "}},
		},
		"is seen in x by": {{began: 1, ended: 4, appends: both, unknown: true}, {began: 2, ended: 3, reads: reads{"x": "0 ", "y": ""}}},
		"ended before":    {{began: 1, ended: 2, appends: x, reads: reads{"x": ""}}, {began: 3, ended: 4, reads: reads{"x": ""}}},
		"misses in y":     {{began: 1, ended: 3, appends: x, reads: reads{"x": "", "y": ""}}, {began: 2, ended: 4, appends: both[1:], reads: reads{"x": "", "y": ""}}},
		"twice":           {{began: 1, ended: 2, appends: x, unknown: true}, {began: 3, ended: 4, reads: reads{"x": "0 0 "}}},
		"to have failed":  {{began: 1, ended: 2, appends: x, failed: true}, {began: 3, ended: 4, reads: reads{"x": "0 "}}},
	} {
		err := (&History{txns: txns, clock: 10}).Check()
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}
