package clustersim

// A State is something rare that the runs should bring about.
type State string

const (
	foundingCut       State = "power cut during the founding"
	diskFilled        State = "host stopped by a full disk"
	syncFailed        State = "host stopped by a failed sync"
	lowDiskRefusal    State = "write refused for low disk"
	hostJoined        State = "host joined"
	hostLost          State = "host lost for good"
	hostWiped         State = "host back with an empty disk"
	addressChanged    State = "host changed its address"
	drainReturned     State = "drain returned"
	hostRemoved       State = "drained host removed"
	directoryCutOff   State = "directory cut off from its quorum"
	levelRaised       State = "level raised"
	splitDone         State = "split done"
	splitLeft         State = "recorded split left to the cluster"
	splitBySize       State = "split by size"
	splitMissed       State = "replica caught up past a split by snapshot"
	parentDestroyed   State = "replica destroyed after it split"
	reservationDenied State = "snapshot refused while another replica held its slots"
	moveDone          State = "operator's move done"
	moveGivenUp       State = "controller gave up a move"
	repairDone        State = "repair done"
	restoreRetried    State = "part of a backup loaded again"
	writeUnknown      State = "write with an unknown outcome"
	writeRetried      State = "write settled by a retry through another host"
	expiryChecked     State = "expired keys required to be off the disks"
	raceSettled       State = "racing callers got one shard"
	createLeft        State = "creation left to the cluster"
	deleteLeft        State = "deletion left to the cluster"
	roomAdopted       State = "shard adopted"
	watchResumed      State = "watch resumed from its cursor"
	watchCutOff       State = "watch told that it is cut off"
	cursorLost        State = "cursor refused after a restore"

	transactionRetried State = "transaction settled by a retry through another host"
	commitSettled      State = "transaction committed without its caller"
	abortSettled       State = "transaction aborted without its caller"
	halfCommitted      State = "transaction left committed in one shard of two"
	backupTaken        State = "backup of one instant checked"
)

// States lists every State.
func States() []State {
	all := []State{
		foundingCut, diskFilled, syncFailed, lowDiskRefusal, hostJoined, hostLost, hostWiped, addressChanged, drainReturned,
		hostRemoved, directoryCutOff, levelRaised, splitDone, splitLeft, splitBySize, splitMissed, parentDestroyed,
		reservationDenied, moveDone, moveGivenUp, repairDone, restoreRetried, writeUnknown, writeRetried, expiryChecked,
		raceSettled, createLeft, deleteLeft, roomAdopted, watchResumed, watchCutOff, cursorLost,
		transactionRetried, commitSettled, abortSettled, halfCommitted, backupTaken,
	}
	for _, s := range steps {
		all = append(all, s.struck())
	}
	return all
}

// loggedStates are those that show only in a host's log, by a part of the message.
var loggedStates = map[string]State{
	"Split a large shard": splitBySize, "Giving up a move": moveGivenUp, "committed=true": commitSettled, "committed=false": abortSettled,
}
