package archive_test

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/rafthost/raft-host/internal/archive"
)

// summaryFormat1 is what released clients send. It must never change.
const summaryFormat1 = `{"format":1,"cluster":"c","started":"2026-01-02T03:04:05Z",` +
	`"digest":"ZGRkZGRkZGRkZGRkZGRkZGRkZGRkZGRkZGRkZGRkZGQ=","app_version":7,"names":{"room":2},` +
	`"spaces":{"bank":[{"kind":"bank","end":"bQ==","generation":1},{"kind":"bank","start":"bQ==","generation":1}]},` +
	`"dropped":[0,3]}`

func TestSummaryKeepsItsFormat(t *testing.T) {
	want := &archive.Summary{
		Header: archive.Header{Cluster: "c", Started: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC)},
		Digest: []byte(strings.Repeat("d", 32)), AppVersion: 7, Names: map[string]int{"room": 2}, Dropped: []int{0, 3},
		Spaces: map[string][]archive.Entry{"bank": {
			{Kind: "bank", End: []byte("m"), Generation: 1}, {Kind: "bank", Start: []byte("m"), Generation: 1},
		}},
	}
	if got, err := want.Encode(); err != nil || string(got) != summaryFormat1 {
		t.Errorf("encoded as %s, %v", got, err)
	}
	for _, encoded := range []string{summaryFormat1, `{"unknown":true,` + summaryFormat1[1:]} {
		if got, err := archive.DecodeSummary([]byte(encoded)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: decoded as %+v, %v", encoded, got, err)
		}
	}
}

func TestBadSummaryIsRefusedWithItsCause(t *testing.T) {
	for encoded, cause := range map[string]string{
		``:                        "cannot be read",
		`{}`:                      "format 0",
		`{"format":2,"names":[]}`: "format 2",
		`{"format":1,"names":[]}`: "cannot be read",
		`{"format":1}`:            "digest has 0 bytes",
		strings.Replace(summaryFormat1, "[0,3]", "[3,0]", 1): "rising order",
	} {
		if _, err := archive.DecodeSummary([]byte(encoded)); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v, want %q", encoded, err, cause)
		}
	}
}
