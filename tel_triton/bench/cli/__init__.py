"""What all the project's commands share, so that bad input costs one line and no results.

errors    the one line with which a command ends
files     checking a folder before the work, and replacing its files only when all are written
options   reading sizes, refusing those that cannot fit in memory, and the options for a user's file
"""
