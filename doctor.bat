@echo off
rem Runs doctor.py with ComfyUI's own Python. Double-click this file, or drop a log file on it.
setlocal
chcp 65001 >nul
set "PACK=%~dp0"
set "FOUND="

rem The Python that last started ComfyUI with this copy of the pack.
if exist "%PACK%__pycache__\python.txt" set /p FOUND=<"%PACK%__pycache__\python.txt"
if defined FOUND if not exist "%FOUND%" set "FOUND="

rem The usual places, inside ComfyUI's folder and then beside it: portable; Desktop, comfy-cli and venv; Pinokio; conda.
for %%R in (..\.. ..\..\..) do for %%P in (python_embeded .venv\Scripts venv\Scripts env\Scripts env python) do (
    if not defined FOUND if exist "%PACK%%%R\%%P\python.exe" set "FOUND=%PACK%%%R\%%P\python.exe"
)

rem The environment that is active in this window, or else any Python.
if not defined FOUND if defined VIRTUAL_ENV set "FOUND=%VIRTUAL_ENV%\Scripts\python.exe"
if not defined FOUND if defined CONDA_PREFIX set "FOUND=%CONDA_PREFIX%\python.exe"
if not defined FOUND python -c "" >nul 2>nul
if not defined FOUND if not errorlevel 1 set "FOUND=python"
if not defined FOUND py -c "" >nul 2>nul
if not defined FOUND if not errorlevel 1 set "FOUND=py"
if not defined FOUND (
    echo ComfyUI's Python was not found. Start ComfyUI once, even if it fails, and then run this again.
    pause
    exit /b 2
)

rem conda keeps its libraries here, and the portable build ignores the user's own packages.
for %%F in ("%FOUND%") do set "FOLDER=%%~dpF"
if exist "%FOLDER%conda-meta" set "PATH=%FOLDER%Library\bin;%PATH%"
set "OPTIONS="
if exist "%FOLDER%python*._pth" set "OPTIONS=-s"

set "DROPPED="
if not "%~1"=="" if exist "%~1" set "DROPPED=--log"
"%FOUND%" %OPTIONS% "%PACK%doctor.py" %DROPPED% %*
set "CODE=%ERRORLEVEL%"
if "%~1"=="" pause
if defined DROPPED pause
exit /b %CODE%
