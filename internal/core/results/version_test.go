package results

import (
	"testing"

	"github.com/rafthost/raft-host/internal/core/codec"
)

func TestAppVersionNeverFallsAndSurvivesImagesAndJournals(t *testing.T) {
	table, loaded := New(codec.ShardSpec{}), New(codec.ShardSpec{})
	if table.Clock(5); string(table.Append(nil)) != "\x05\x00" {
		t.Errorf("with no version the table is %x, which level 1 cannot read", table.Append(nil))
	}
	if table.AppVersion(3) != 3 || table.AppVersion(2) != 3 {
		t.Error("the version fell")
	}
	if err := loaded.Load(table.Append(nil)); err != nil || loaded.AppVersion(0) != 3 || loaded.Clock(0) != 5 {
		t.Errorf("an image gave %+v: %v", loaded, err)
	}
	if err := loaded.Replay(AppendEntry(nil, 9, 6, 4, 0)); err != nil || loaded.AppVersion(0) != 4 || loaded.Clock(0) != 6 {
		t.Errorf("a journal gave %+v: %v", loaded, err)
	}
}
